//! Nodes of earlier releases count together with current nodes, under plans too. Their scripts are
//! in `format-1`.

use std::time::Duration;

use fastrand::Rng;
use limitry::{ManualClock, Reason};

use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs};
use crate::{start_node, start_with_manual_clock};

#[derive(Clone, Copy, Debug)]
pub enum Release {
    /// Commit e3aad8b, which has no plans, leases or lock-outs.
    First,
    /// Commit 06a1939.
    Second,
}

/// A rule as both releases encode it: the algorithm, a number of steps, the microseconds that those
/// take, the size and an option.
pub type EncodedRule = [u64; 5];

const DAY_MICROS: u64 = 86_400_000_000;

/// `count` must divide a day's microseconds.
pub fn encode_daily_rule(algorithm: &str, count: u64) -> EncodedRule {
    match algorithm {
        "token-bucket" => [0, 1, DAY_MICROS / count, count, count * 1000],
        "leaky-bucket" => [1, 1, DAY_MICROS / count, count, count * 1000],
        "fixed-window" => [2, 1, DAY_MICROS, count, 1440],
        _ => [3, 1, DAY_MICROS / 10, count, 10],
    }
}

fn encode_message_pack(number: u64) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        0x80..0x1_0000 => [&[0xcd], &number.to_be_bytes()[6..]].concat(),
        0x1_0000..0x1_0000_0000 => [&[0xce], &number.to_be_bytes()[4..]].concat(),
        _ => [&[0xcf], &number.to_be_bytes()[..]].concat(),
    }
}

/// One request to an old script. `operation` is the script's opcode.
pub struct Request {
    pub operation: u8,
    pub cost: u64,
    pub lease: u64,
    pub max_permits: u64,
}

pub struct OldNode {
    release: Release,
    connection: redis::Connection,
    script_hash: String,
    clock: ManualClock,
}

impl OldNode {
    pub fn connect(release: Release, server: &Server, clock: &ManualClock) -> Self {
        let script = match release {
            Release::First => include_str!("format-1/decide.lua"),
            Release::Second => include_str!("format-1/decide-06a1939.lua"),
        };
        let mut connection = server.connection();
        let script_hash = redis::cmd("SCRIPT")
            .arg(("LOAD", script))
            .query(&mut connection)
            .unwrap();
        Self {
            release,
            connection,
            script_hash,
            clock: clock.clone(),
        }
    }

    /// Returns whether `cost` is admitted for `key` of the limit `api`.
    pub fn check(&mut self, key: &str, rules: &[EncodedRule], cost: u64) -> bool {
        self.run(
            key,
            rules,
            Request {
                operation: 0,
                cost,
                lease: 0,
                max_permits: 0,
            },
        )
    }

    /// Runs `request`, whose leases last 30 s, and returns whether it is admitted.
    pub fn run(&mut self, key: &str, rules: &[EncodedRule], request: Request) -> bool {
        let Request {
            operation,
            cost,
            lease,
            max_permits,
        } = request;
        let (list_header_length, code_offset) = match self.release {
            Release::First => (8, 4),
            Release::Second => (40, 12),
        };
        let mut list = vec![0; list_header_length];
        if max_permits > 0 {
            list[16..32].copy_from_slice(
                [max_permits as f64, 30e6]
                    .map(f64::to_le_bytes)
                    .as_flattened(),
            );
        }
        for rule in rules {
            let id: Vec<_> = rule.iter().copied().flat_map(encode_message_pack).collect();
            list.push(id.len() as u8);
            list.extend(id);
        }
        let request = [
            &[operation, 3, 0][..],
            &(cost as f64).to_le_bytes(),
            &(lease as f64).to_le_bytes(),
        ]
        .concat();
        let reply: Vec<u8> = redis::cmd("EVALSHA")
            .arg((&self.script_hash, 1, format!("limitry:1:api:t:{key}")))
            .arg((request, self.clock.now().as_micros().to_string(), list))
            .query(&mut self.connection)
            .unwrap();
        f64::from_le_bytes(*reply[code_offset..].first_chunk().unwrap()) % 4.0 == 0.0
    }

    fn count_admissions(&mut self, key: &str, rules: &[EncodedRule], call_count: usize) -> usize {
        (0..call_count)
            .filter(|_| self.check(key, rules, 1))
            .count()
    }
}

fn format_plans(algorithm: &str) -> String {
    format!(
        "rules = '{algorithm} 10/day'\nplans.pro = '{algorithm} 40/day'\n\
         plans.team = '{algorithm} 100/day'"
    )
}

#[test]
fn a_plain_value_has_the_same_bytes_as_before() {
    let (server, _, clock) = start_with_manual_clock();
    let mut old = OldNode::connect(Release::Second, &server, &clock);
    let rules = ALGORITHMS.map(|algorithm| format!("{algorithm} 10/day"));
    let api = start_node(&server, &clock, &format!("rules = {rules:?}")).limit("api");
    for cost in [3, 2, 9] {
        let encoded_rules = ALGORITHMS.map(|algorithm| encode_daily_rule(algorithm, 10));
        assert_eq!(
            old.check("old", &encoded_rules, cost),
            api.check_n("new", cost).is_allowed()
        );
        let [old_value, new_value] = ["old", "new"]
            .map(|key| server.query::<Vec<u8>>(&format!("GET limitry:1:api:t:{key}")));
        assert_eq!(old_value, new_value);
        clock.advance(secs(9000.0));
    }
}

#[test]
fn usage_that_a_lower_plan_has_capped_counts_on_every_release() {
    let (server, _, clock) = start_with_manual_clock();
    for release in [Release::First, Release::Second] {
        let mut old = OldNode::connect(release, &server, &clock);
        for algorithm in ALGORITHMS {
            let api = start_node(&server, &clock, &format_plans(algorithm)).limit("api");
            let [low, high] = [10, 100].map(|count| [encode_daily_rule(algorithm, count)]);

            let key = &format!("capped-by-new-{release:?}-{algorithm}");
            assert!(old.check(key, &high, 60) && !api.check(key).is_allowed());
            clock.advance(secs(1.0));
            // The first release adds the lower rule's 10 to the capped usage, whichever release
            // wrote them.
            let adds_both = matches!(release, Release::First) && algorithm != "sliding-window";
            let expected = if adds_both { 30 } else { 40 };
            assert_eq!(old.count_admissions(key, &high, 100), expected, "{key}");

            let key = &format!("capped-by-old-{release:?}-{algorithm}");
            assert!(api.plan("team").check_n(key, 60).is_allowed() && !old.check(key, &low, 1));
            clock.advance(secs(1.0));
            assert_eq!(
                count_admitted(100, || api.plan("team").check(key)),
                40,
                "{key}"
            );
        }
    }
}

#[test]
fn a_key_that_alternates_between_plans_and_releases_gets_exactly_the_largest_plan() {
    let (server, _, clock) = start_with_manual_clock();
    let mut old = OldNode::connect(Release::Second, &server, &clock);
    for algorithm in ALGORITHMS {
        let api = start_node(&server, &clock, &format_plans(algorithm)).limit("api");
        for seed in 0..10 {
            let mut rng = Rng::with_seed(seed);
            let key = &format!("{algorithm}{seed}");
            let mut admitted = 0;
            for _ in 0..500 {
                clock.advance(Duration::from_micros(rng.u64(1..50)));
                let (plan, count) = [("", 10), ("pro", 40), ("team", 100)][rng.usize(..3)];
                admitted += if rng.bool() {
                    u64::from(old.check(key, &[encode_daily_rule(algorithm, count)], 1))
                } else {
                    api.plan(plan).take_up_to(key, 1).0
                };
            }
            assert_eq!(admitted, 100, "{key}");
        }
    }
}

#[test]
fn no_conversion_refills_the_one_rule_of_an_old_node() {
    let (server, _, clock) = start_with_manual_clock();
    for release in [Release::First, Release::Second] {
        let mut old = OldNode::connect(release, &server, &clock);
        for algorithm in ALGORITHMS {
            let api = start_node(&server, &clock, &format_plans(algorithm)).limit("api");
            for (seed, count) in (0..).zip([10, 40, 100].repeat(3)) {
                let key = &format!("{release:?}-{algorithm}-{seed}");
                let mut rng = Rng::with_seed(seed);
                let rules = [encode_daily_rule(algorithm, count)];
                // The first release reads capped usage only under its own rule, so it is held to
                // two plans.
                let all_plans = [("", 10), ("pro", 40), ("team", 100)];
                let plans = match release {
                    Release::First => {
                        &[all_plans[0], all_plans[if count == 40 { 1 } else { 2 }]][..]
                    }
                    Release::Second => &all_plans,
                };
                let mut admitted = 0;
                for _ in 0..300 {
                    clock.advance(Duration::from_micros(rng.u64(1..50)));
                    let (plan, plan_count) = plans[rng.usize(..plans.len())];
                    let (is_allowed, max_total) = if rng.u8(..3) == 0 {
                        (old.check(key, &rules, 1), count)
                    } else {
                        (api.plan(plan).take_up_to(key, 1).0 == 1, plan_count)
                    };
                    admitted += u64::from(is_allowed);
                    assert!(
                        !is_allowed || admitted <= max_total,
                        "{key}: {admitted} of {max_total}"
                    );
                }
                assert!(admitted >= 20, "{key}: {admitted}");
            }
        }
    }
}

#[test]
fn a_rule_that_only_kept_count_for_another_plan_keeps_counting() {
    let (server, _, clock) = start_with_manual_clock();
    let mut old = OldNode::connect(Release::Second, &server, &clock);
    let fields = "rules = 'fixed-window 100/day'\nplans.pro = 'token-bucket 1000/day'";
    let api = start_node(&server, &clock, fields).limit("api");
    // That release added to each plan a rule of the other's algorithm that is too large to deny.
    let max_count = 1_000_000_000_000_000;
    let own_rules = [
        encode_daily_rule("fixed-window", 100),
        [0, 1, 86_400_000, max_count, 1_000_000],
    ];
    let pro_rules = [
        encode_daily_rule("token-bucket", 1000),
        [2, 1, DAY_MICROS, max_count, 1440],
    ];

    assert!(old.check("key", &own_rules, 30) && old.check("key", &pro_rules, 20));
    clock.advance(secs(1.0));
    assert_eq!(api.check_n("key", 10).remaining(), 40);
    assert_eq!(api.plan("pro").check_n("key", 100).remaining(), 850);
    clock.advance(secs(1.0));
    assert_eq!(old.count_admissions("key", &own_rules, 100), 40);
    assert_eq!(api.peek("key").remaining(), 0);
}

#[test]
fn old_nodes_keep_reset_markers_and_shortfalls() {
    let (server, _, clock) = start_with_manual_clock();
    let fields = "rules = ['fixed-window 10/day', 'lockout 1h']";
    let api = start_node(&server, &clock, fields).limit("api");
    for release in [Release::First, Release::Second] {
        let mut old = OldNode::connect(release, &server, &clock);
        let key = &format!("{release:?}");
        let rules = [encode_daily_rule("fixed-window", 10)];
        let voided = api.reserve(key, 8, Duration::ZERO);
        assert!(api.reset(key).is_allowed());
        let open = api.reserve(key, 4, Duration::ZERO);
        assert!(old.check(key, &rules, 3) && !api.check_n(key, 5).is_allowed());
        clock.advance(secs(1.0));
        assert!(old.check(key, &rules, 1));
        api.cancel(voided);
        assert_eq!(api.peek(key).reason(), Some(Reason::LockedOut), "{key}");
        api.cancel(open);
        assert_eq!(api.peek(key).remaining(), 6, "{key}");
    }
}

#[test]
fn an_old_node_with_the_older_period_keeps_its_count() {
    let (server, _, clock) = start_with_manual_clock();
    for release in [Release::First, Release::Second] {
        let mut old = OldNode::connect(release, &server, &clock);
        for algorithm in ALGORITHMS {
            let key = &format!("{release:?}{algorithm}");
            let rules = [encode_daily_rule(algorithm, 100)];
            let api =
                start_node(&server, &clock, &format!("rules = '{algorithm} 50/h'")).limit("api");
            assert!(old.check(key, &rules, 30));
            assert_eq!(api.check(key).remaining(), 19, "{key}");
            clock.advance(secs(1.0));
            assert!(old.check(key, &rules, 60));
            assert_eq!(api.check(key).remaining(), 18, "{key}");
            assert_eq!(old.count_admissions(key, &rules, 50), 10, "{key}");
        }
    }
}
