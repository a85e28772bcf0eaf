use super::source::DECIDE;
use super::*;
use crate::rule::CounterSet;

/// Lua 5.3 and later, as in Dragonfly, refuse a fraction for `%d`, where Redis's Lua 5.1 drops it.
const STRICT_FORMAT: &str = "local lenient_format = string.format
local string = { format = function(pattern, number)
  assert(pattern ~= '%d' or number % 1 == 0, 'number has no integer representation')
  return lenient_format(pattern, number)
end }
";

#[test]
fn the_script_formats_no_fraction_as_an_integer() {
    let url = std::env::var("REDIS_URL").expect("scripts/with-redis.sh sets REDIS_URL");
    let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
    let rules: Vec<crate::Rule> = ["token-bucket 7/s burst 1000", "in-flight 500 hold 1001ms"]
        .map(|rule| rule.parse().unwrap())
        .into();
    let counters = CounterSet::default().reload(std::slice::from_ref(&rules), 0);
    let rule_list = RuleList::new(&rules, &counters, true);
    let key = generate_probe_key("limitry");
    for lease in 1..60 {
        let mut batch = Batch::new(true);
        batch.add_key(&key, &rule_list, 0);
        batch.add_operation(&ScriptOperation::Enter { cost: 1, lease }, 0, 0);
        let command = batch.to_command(false, None, Some((&[&key[..], b"-log"].concat(), lease)));
        let mut strict_command = redis::cmd("EVAL");
        strict_command.arg([STRICT_FORMAT, DECIDE.source].concat());
        for argument in command.args_iter().skip(2) {
            let redis::Arg::Simple(bytes) = argument else {
                panic!("the command has no cursor")
            };
            strict_command.arg(bytes);
        }
        let reply: Vec<u8> = strict_command.query(&mut connection).unwrap();
        let reply = Replies::new(&reply).unwrap().take_reply(1).unwrap();
        assert!(
            reply
                .to_result(&ScriptOperation::Check(1), &rule_list)
                .decision
                .is_allowed()
        );
    }
}
