use limitry::{KeyedLimiter, RuleError};

fn main() -> Result<(), RuleError> {
    let users = KeyedLimiter::new("sliding-window 2/5s".parse()?);
    for _ in 0..3 {
        let decision = users.check("alice");
        println!(
            "{}",
            if decision.is_allowed() {
                "served"
            } else {
                "refused"
            }
        );
    }
    Ok(())
}
