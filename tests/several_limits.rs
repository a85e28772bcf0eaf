//! `check_all` and batches.

mod support;

use limitry::Verdict::{Allow, Delay, Deny, Full, Never};
use limitry::{KeyedLimiter, Limiter, check_all};
use support::{
    ALGORITHMS, count_admitted, create_keyed, create_single, secs, sum_over_threads,
    summarize_decision,
};

#[test]
fn a_denial_by_one_limit_consumes_nothing_from_another() {
    for (algorithm, site_first) in ALGORITHMS
        .into_iter()
        .flat_map(|name| [(name, true), (name, false)])
    {
        let site = Limiter::new(format!("{algorithm} 10/3660days").parse().unwrap());
        let users = KeyedLimiter::new(format!("{algorithm} 2/3660days").parse().unwrap());
        let check_claims = |user: &str| {
            let mut claims = [users.claim(user, 1), site.claim(1)];
            claims.rotate_left(site_first.into());
            check_all(&claims)
        };
        assert_eq!(
            (
                count_admitted(20, || check_claims("A")),
                count_admitted(1, || check_claims("B"))
            ),
            (2, 1)
        );
        assert_eq!(
            (check_claims("A").refused_by(), site.peek().remaining()),
            (Some(site_first.into()), 7)
        );
    }
}

#[test]
fn the_decision_is_the_most_restrictive_of_the_claims() {
    let (short, _) = create_keyed("sliding-window 2/5s");
    let (long, _) = create_keyed("fixed-window 3/day");
    let (paced, _) = create_single("leaky-bucket 1/s queue 9");
    let check_claims = |cost| {
        check_all(&[
            short.claim("key", cost),
            long.claim("key", cost),
            paced.claim(1),
        ])
    };
    assert_eq!(
        (
            summarize_decision(check_claims(1)),
            check_claims(0).refused_by()
        ),
        ((Allow, 1, secs(0.0)), None)
    );
    assert_eq!(summarize_decision(check_claims(1)), (Delay, 0, secs(2.0)));
    // A denial has the balance of the limit that denied.
    for (cost, verdict, remaining, wait, denying_index) in [
        (1, Deny, 0, 5.5, 0),
        (2, Deny, 1, 86_400.0, 1),
        (3, Never, 0, 0.0, 0),
    ] {
        assert_eq!(
            (
                summarize_decision(check_claims(cost)),
                check_claims(cost).refused_by()
            ),
            ((verdict, remaining, secs(wait)), Some(denying_index))
        );
    }
    assert_eq!(paced.peek().remaining(), 6);
}

#[test]
fn claims_on_one_key_add_up() {
    let limiter = KeyedLimiter::new("token-bucket 5/3660days".parse().unwrap());
    let check_claims =
        |costs: [u64; 2]| check_all(&costs.map(|cost| limiter.claim("key", cost))).verdict();
    assert_eq!(
        [[1, 1], [3, 3], [2, 2], [u64::MAX, 2], [2, 1]].map(check_claims),
        [Allow, Never, Deny, Never, Allow]
    );
}

#[test]
fn a_full_table_or_too_many_claims_consume_nothing() {
    let (site, _) = create_single("leaky-bucket 100/s");
    let (users, _) = create_keyed("token-bucket 1/s");
    let users = users.with_max_keys(0);
    assert!(users.check("B").is_allowed());
    let denial = check_all(&[site.claim(1), users.claim("B", 1)]);
    assert_eq!((denial.verdict(), denial.refused_by()), (Full, Some(1)));
    assert_eq!(summarize_decision(check_all(&[site.claim(1); 65])).0, Never);
    assert_eq!(site.peek().remaining(), 100);
    assert!(check_all(&[]).is_allowed() && check_all(&[site.claim(1); 64]).is_allowed());
}

#[test]
fn concurrent_callers_consume_from_both_limits_or_neither() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let rule = |count| match algorithm {
            "token-bucket" => format!("token-bucket 0/s burst {count}"),
            _ => format!("{algorithm} {count}/3660days"),
        };
        let site = Limiter::new(rule(1_000_000).parse().unwrap());
        let users = KeyedLimiter::new(rule(3).parse().unwrap());
        let call_count = std::sync::atomic::AtomicU64::new(0);
        let admitted = sum_over_threads(4, |_| {
            count_admitted(100_000, || {
                let user = call_count.fetch_add(1, std::sync::atomic::Ordering::Relaxed) / 8;
                check_all(&[site.claim(1), users.claim(user, 1)])
            })
        });
        assert_eq!(
            (admitted, site.peek().remaining()),
            (150_000, 850_000),
            "{algorithm}"
        );
    }
}

#[test]
fn a_batch_decides_as_the_same_calls_in_order_would() {
    let rng = &mut fastrand::Rng::with_seed(5);
    for algorithm in ALGORITHMS {
        let [(batched, clock), (unbatched, unbatched_clock)] =
            [(); 2].map(|()| create_keyed(&format!("{algorithm} 5/s")));
        for _ in 0..500 {
            let pause = secs(rng.f64() * 0.3);
            clock.advance(pause);
            unbatched_clock.advance(pause);
            let keys = 1 << rng.u32(..12);
            let requests: Vec<_> = (0..rng.usize(..100))
                .map(|_| (rng.u64(..keys), rng.u64(..7)))
                .collect();
            let mut decisions = Vec::new();
            batched.check_batch_n(requests.iter().copied(), &mut decisions);
            assert_eq!(
                decisions,
                requests
                    .iter()
                    .map(|&(key, cost)| unbatched.check_n(key, cost))
                    .collect::<Vec<_>>()
            );
        }
    }
}

#[test]
fn racing_batches_admit_exactly_the_limit() {
    let limiter = KeyedLimiter::new("token-bucket 0/s burst 5".parse().unwrap());
    let admitted = sum_over_threads(4, |_| {
        let mut decisions = Vec::new();
        limiter.check_batch((0..200_000_u64).map(|call| call / 2), &mut decisions);
        decisions
            .iter()
            .filter(|decision| decision.is_allowed())
            .count() as u64
    });
    assert_eq!(admitted, 500_000);
}
