//! Compares the time of a decision on the real clock with the peers' times.

use std::num::NonZeroU32;
use std::time::Duration;

use governor::Quota;
use limitry::{KeyedLimiter, Limiter, check_all};
use limitry_benches::contender::Contender;
use limitry_benches::load::{self, BATCH_SIZE, LoadKey};
use limitry_benches::peers;
use limitry_benches::report::{
    compute_geometric_mean, find_min, print_comparison, report_max_target, report_min_target,
};
use limitry_benches::timing::{Timer, is_selected};

const KEY_COUNTS: [usize; 4] = [1000, 100_000, 1_000_000, 10_000_000];
/// With a refill of one token per hour, this burst admits every call, and every key stays live.
const BURST: u32 = 1_000_000;
/// Short enough that keys roll over to new slices and carry a history while they are timed.
const SLIDING_PERIOD: Duration = Duration::from_secs(60);

/// Times every algorithm and peer on `key_count` keys that are all admitted. Returns the load's
/// name.
fn measure_admissions<K: LoadKey>(timer: &mut Timer, key_count: usize) -> String {
    let load = format!("{} {} keys", load::format_count(key_count), K::NAME);
    if !is_selected(&load) {
        return load;
    }
    let requests = &load::create_requests::<K>(key_count);
    let create_contender = |name, rule: &str| {
        Contender::new(
            name,
            requests,
            true,
            peers::create_limitry_check(&format!("{name} {rule}")),
        )
    };
    let sliding = rate_net::Builder::new()
        .algorithm(rate_net::Algorithm::SlidingWindowCounter)
        .quota(BURST, SLIDING_PERIOD);
    let mut contenders = vec![
        create_contender("sliding-window", &format!("{BURST}/{SLIDING_PERIOD:?}")),
        Contender::new(
            "rate-net-sliding",
            requests,
            true,
            peers::create_rate_net(sliding, key_count),
        ),
        create_contender("fixed-window", &format!("{BURST}/365days")),
        create_contender("leaky-bucket", &format!("1/h queue {BURST}")),
        create_contender("token-bucket", &format!("1/h burst {BURST}")),
        Contender::new("governor", requests, true, peers::create_governor(BURST)),
        Contender::new(
            "governor-foldhash",
            requests,
            true,
            peers::create_governor_foldhash(BURST),
        ),
        Contender::new(
            "rate-net",
            requests,
            true,
            peers::create_rate_net_bucket(BURST, key_count),
        ),
    ];
    if requests[0].as_text().is_some() && key_count <= peers::RATEGUARD_MAX_KEYS {
        // rateguard's burst is small, so admitting every call needs a high rate. Idle keys stay in
        // its table.
        let limit = rateguard::Limit::per_second(200_000);
        contenders.push(Contender::new(
            "rateguard",
            requests,
            true,
            peers::create_rateguard(limit, key_count),
        ));
    }
    timer.measure(&load, &mut contenders);
    load
}

/// Times batches against single calls, and two rules against one. Returns the load's name.
fn measure_batches_and_rules<K: LoadKey>(timer: &mut Timer, key_count: usize) -> String {
    let load = format!(
        "combined, {} {} keys",
        load::format_count(key_count),
        K::NAME
    );
    if !is_selected(&load) {
        return load;
    }
    let requests = &load::create_requests::<K>(key_count);
    let batches: Vec<&[K]> = requests
        .chunks(BATCH_SIZE)
        .filter(|batch| batch.len() == BATCH_SIZE)
        .collect();
    let rule = format!("token-bucket 1/h burst {BURST}");
    let [batched, first, second] =
        [(); 3].map(|()| KeyedLimiter::new(rule.parse().expect("the rule is invalid")));
    let batch = |keys: &&[K]| peers::check_batch(&batched, keys);
    let check_both = |key: &K| check_all(&[first.claim(key, 1), second.claim(key, 1)]).is_allowed();
    timer.measure(
        &load,
        &mut [
            Contender::new("batch", &batches, true, batch).with_decisions_per_call(BATCH_SIZE),
            Contender::new("governor", requests, true, peers::create_governor(BURST)),
            Contender::new(
                "one rule",
                requests,
                true,
                peers::create_limitry_check(&rule),
            ),
            Contender::new(
                "two rules",
                requests,
                true,
                peers::create_limitry_check(load::TWO_RULES),
            ),
            Contender::new("two limiters", requests, true, check_both),
        ],
    );
    load
}

/// Times denials on `key_count` keys. Returns the load's name.
fn measure_denials<K: LoadKey>(timer: &mut Timer, key_count: usize) -> String {
    let load = format!("denied, {} {} keys", load::format_count(key_count), K::NAME);
    if is_selected(&load) {
        let requests = &load::create_requests::<K>(key_count);
        timer.measure(
            &load,
            &mut [
                Contender::new(
                    "token-bucket",
                    requests,
                    false,
                    peers::create_limitry_check("token-bucket 1/h"),
                ),
                Contender::new("governor", requests, false, peers::create_governor(1)),
                Contender::new(
                    "governor-foldhash",
                    requests,
                    false,
                    peers::create_governor_foldhash(1),
                ),
                Contender::new(
                    "rate-net",
                    requests,
                    false,
                    peers::create_rate_net_bucket(1, key_count),
                ),
            ],
        );
    }
    load
}

/// Times settling, charging and refunding. governor has none of those, so its check is the
/// baseline. Returns the load's name.
fn measure_corrections(timer: &mut Timer, key_count: usize) -> String {
    let load = format!("corrections, {} text keys", load::format_count(key_count));
    if is_selected(&load) {
        let requests = &load::create_requests::<String>(key_count);
        let rule = format!("token-bucket 1/h burst {BURST}");
        let [settled, charged, refunded] =
            [(); 3].map(|()| KeyedLimiter::new(rule.parse().expect("the rule is invalid")));
        for key in requests {
            _ = refunded.charge(key, BURST.into());
        }
        let settle = |key: &String| {
            let reservation = settled.reserve(key, 2, Duration::ZERO);
            let is_allowed = reservation.decision().is_allowed();
            settled.settle(reservation, 1);
            is_allowed
        };
        timer.measure(
            &load,
            &mut [
                Contender::new("reserve and settle", requests, true, settle),
                Contender::new("charge", requests, true, |key: &String| {
                    charged.charge(key, 1).is_allowed()
                }),
                Contender::new("refund", requests, true, |key: &String| {
                    refunded.refund(key, 1);
                    true
                }),
                Contender::new("governor", requests, true, peers::create_governor(BURST)),
            ],
        );
    }
    load
}

/// Times an unkeyed limiter that admits every call if `expected`, and otherwise denies every call.
/// Returns the load's name.
fn measure_single_limiter(timer: &mut Timer, expected: bool) -> String {
    let billion = NonZeroU32::new(1_000_000_000).expect("the rate is 0");
    let (load, rule, quota) = if expected {
        (
            "one limiter",
            "token-bucket 1000000000/s",
            Quota::per_second(billion),
        )
    } else {
        (
            "denied, one limiter",
            "token-bucket 1/h",
            Quota::per_hour(NonZeroU32::MIN),
        )
    };
    if is_selected(load) {
        let requests = &[(); 1 << 16];
        let limiter = Limiter::new(rule.parse().expect("the rule is invalid"));
        let peer = governor::RateLimiter::direct(quota);
        timer.measure(
            load,
            &mut [
                Contender::new("token-bucket", requests, expected, |()| {
                    limiter.check().is_allowed()
                }),
                Contender::new("governor", requests, expected, |()| peer.check().is_ok()),
            ],
        );
    }
    load.to_owned()
}

fn main() {
    let mut timer = Timer::default();
    let single_loads = [
        measure_single_limiter(&mut timer, true),
        measure_single_limiter(&mut timer, false),
    ];
    let mut keyed_loads = KEY_COUNTS
        .map(|key_count| measure_admissions::<u64>(&mut timer, key_count))
        .to_vec();
    keyed_loads
        .extend(KEY_COUNTS.map(|key_count| measure_admissions::<String>(&mut timer, key_count)));
    let denial_loads = [1000, 1_000_000].map(|key_count| {
        [
            measure_denials::<u64>(&mut timer, key_count),
            measure_denials::<String>(&mut timer, key_count),
        ]
    });

    let [small_loads, large_loads] = [1000, 1_000_000].map(|key_count| {
        [
            measure_batches_and_rules::<u64>(&mut timer, key_count),
            measure_batches_and_rules::<String>(&mut timer, key_count),
        ]
    });

    let correction_loads =
        [1000, 1_000_000].map(|key_count| measure_corrections(&mut timer, key_count));

    let peer_names = ["governor", "governor-foldhash", "rate-net", "rateguard"];
    let [governor, others @ ..] = print_comparison(
        &timer,
        "Keyed token bucket",
        &keyed_loads,
        "token-bucket",
        peer_names,
    );
    report_min_target(
        "Speed over governor, geometric mean",
        compute_geometric_mean(&governor),
        3.0,
    );
    report_min_target("Speed over governor, worst cell", find_min(&governor), 1.3);
    report_min_target(
        "Speed over the other peers, worst cell",
        find_min(&others.concat()),
        1.0,
    );

    let variants = ["leaky-bucket", "fixed-window"];
    let ratios = print_comparison(
        &timer,
        "Leaky bucket and fixed window",
        &keyed_loads,
        "token-bucket",
        variants,
    );
    for (name, ratios) in variants.iter().zip(ratios) {
        report_max_target(
            &format!("Time of {name} over token-bucket, geometric mean"),
            compute_geometric_mean(&ratios),
            1.15,
        );
    }

    let [sliding] = print_comparison(
        &timer,
        "Sliding window",
        &keyed_loads,
        "sliding-window",
        ["rate-net-sliding"],
    );
    report_min_target(
        "Speed over rate-net, geometric mean",
        compute_geometric_mean(&sliding),
        2.0,
    );
    report_min_target("Speed over rate-net, worst cell", find_min(&sliding), 1.5);
    let at_1m_keys = timer.get_ratio("1M text keys", "rate-net-sliding", "sliding-window", 1);
    report_min_target(
        "Speed over rate-net at 1M text keys, one thread",
        at_1m_keys,
        1.5,
    );

    let [batches, _] = print_comparison(
        &timer,
        "Batches of 32, per key",
        &large_loads,
        "batch",
        ["governor", "one rule"],
    );
    report_min_target("Speed over governor, worst cell", find_min(&batches), 5.0);

    let [two_rule_ratios, _] = print_comparison(
        &timer,
        "Two rules on one key",
        &[small_loads, large_loads].concat(),
        "one rule",
        ["two rules", "two limiters"],
    );
    report_max_target(
        "Time of two rules over one, worst cell",
        two_rule_ratios.iter().copied().reduce(f64::max),
        1.4,
    );

    print_comparison(
        &timer,
        "Corrections",
        &correction_loads,
        "governor",
        ["reserve and settle", "charge", "refund"],
    );

    let [direct] = print_comparison(
        &timer,
        "One limiter",
        &single_loads,
        "token-bucket",
        ["governor"],
    );
    report_min_target(
        "Speed over governor, one thread",
        direct.first().copied(),
        0.95,
    );
    report_min_target(
        "Speed over governor, two threads",
        direct.get(1).copied(),
        1.0,
    );

    print_comparison(
        &timer,
        "Keyed denials",
        denial_loads.as_flattened(),
        "token-bucket",
        ["governor", "governor-foldhash", "rate-net"],
    );
}
