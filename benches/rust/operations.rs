//! Repeats one public operation from Rust. `benches/src/runner.rs` defines the arguments.
//!
//! Each operation returns whether its result was the expected one.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use limitry::{
    AsKey, Breaker, Bulkhead, Decision, Guard, GuardSettings, KeyedLimiter, Limit, Limiter,
    Operation, Outcome, OutgoingCall, Registry, Rule, Verdict, check_all, start_entering,
};
use limitry_benches::contender::Contender;
use limitry_benches::load::{BATCH_SIZE, RULE};

// The C and Go programs define the same constants.
const ESTIMATED_COST: u64 = 10;
const ACTUAL_COST: u64 = 4;
const HOST: &str = "api.example.com";
const PROXY_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
const MAX_WAIT: Duration = Duration::from_secs(1);

struct Arguments<'a> {
    operation: &'a str,
    target: &'a str,
    rule: &'a str,
    rules_text: &'a str,
    /// The lines of `REQUESTS_FILE`.
    lines: &'a [&'a str],
}

fn serve<R: Sync>(requests: &[R], call: impl Fn(&R) -> bool + Sync) {
    Contender::new("Rust", requests, true, call).serve_commands();
}

/// Returns a function that returns 1, 2, 3 and so on. Only one thread may call it.
fn create_counter() -> impl Fn() -> u64 + Sync {
    let counter = AtomicU64::new(0);
    move || {
        let count = counter.load(Relaxed) + 1;
        counter.store(count, Relaxed);
        count
    }
}

/// Returns `text`, and a copy in which the first rate of `1/min` is doubled.
fn create_variants(text: &str) -> [String; 2] {
    [text.to_owned(), text.replacen("1/min", "2/min", 1)]
}

fn parse_rules(text: &str) -> Vec<Rule> {
    Rule::parse_list(text).expect("RULE is invalid")
}

/// Serves an operation that every target has, and evaluates to whether `$operation` is one.
/// `$request` names each element of `$requests`, and `$key` repeats that name for a target that
/// takes a key.
macro_rules! serve_common {
    ($operation:expr, $limit:ident, $requests:ident, $request:ident $(, $key:ident)?) => {'serve: {
        for $request in $requests {
            _ = $limit.check($($key)?);
        }
        match $operation {
            "allow" | "check" => serve($requests, |$request| $limit.check($($key)?).is_allowed()),
            "check-denied" => {
                serve($requests, |$request| $limit.check($($key)?).verdict() == Verdict::Deny)
            }
            "peek" => serve($requests, |$request| $limit.peek($($key)?).is_allowed()),
            "admit" => serve($requests, |$request| {
                let (decision, headers) = $limit.admit($($key,)? 1);
                decision.is_allowed() && black_box(headers).limit().is_some()
            }),
            "wait" => {
                serve($requests, |$request| $limit.wait($($key,)? 1, Duration::MAX).is_allowed())
            }
            "take-up-to" => serve($requests, |$request| $limit.take_up_to($($key,)? 2).0 == 2),
            "charge" => serve($requests, |$request| $limit.charge($($key,)? 1).is_allowed()),
            "check-and-refund" => serve($requests, |$request| {
                let is_allowed = $limit.check_n($($key,)? 2).is_allowed();
                _ = $limit.refund($($key,)? 1);
                is_allowed
            }),
            "check-and-reset" => serve($requests, |$request| {
                let is_allowed = $limit.check($($key)?).is_allowed();
                _ = $limit.reset($($key)?);
                is_allowed
            }),
            "reserve-and-cancel" => serve($requests, |$request| {
                let reservation = $limit.reserve($($key,)? ESTIMATED_COST, Duration::ZERO);
                let is_allowed = reservation.decision().is_allowed();
                $limit.cancel(reservation);
                is_allowed
            }),
            "reserve-and-settle" => serve($requests, |$request| {
                let reservation = $limit.reserve($($key,)? ESTIMATED_COST, Duration::ZERO);
                let is_allowed = reservation.decision().is_allowed();
                $limit.settle(reservation, ACTUAL_COST);
                is_allowed
            }),
            // Dropping the result releases the permit.
            "enter-and-release" => serve($requests, |$request| $limit.enter($($key,)? 1).is_ok()),
            "check-all" => {
                let site = Limiter::new(parse_rules(RULE)[0]);
                serve($requests, |$request| {
                    check_all(&[site.claim(1), $limit.claim($($key,)? 1)]).is_allowed()
                })
            }
            "start-and-poll" => serve($requests, |$request| {
                let result = $limit.start($($key,)? Operation::Check(1)).poll(Waker::noop());
                matches!(result, ControlFlow::Break(decision) if decision.is_allowed())
            }),
            _ => break 'serve false,
        }
        true
    }};
}

/// Records whether every decision of a batch is an admission.
struct BatchResult {
    are_all_allowed: bool,
}

impl Extend<Decision> for BatchResult {
    fn extend<I: IntoIterator<Item = Decision>>(&mut self, decisions: I) {
        for decision in decisions {
            self.are_all_allowed &= decision.is_allowed();
        }
    }
}

fn serve_batches<K: Sync>(keys: &[K], check_batch: impl Fn(&[K], &mut BatchResult) + Sync) {
    serve(keys.as_chunks::<BATCH_SIZE>().0, |batch| {
        let mut result = BatchResult {
            are_all_allowed: true,
        };
        check_batch(batch, &mut result);
        result.are_all_allowed
    });
}

fn serve_limiter(arguments: &Arguments<'_>) {
    let &Arguments {
        operation,
        rule,
        lines,
        ..
    } = arguments;
    let rules = parse_rules(rule);
    let limiter = Limiter::with_rules(&rules, None).expect("RULE is invalid");
    if serve_common!(operation, limiter, lines, _line) {
        return;
    }
    match operation {
        "set-rule" => {
            let variants = create_variants(rule);
            let get_next = create_counter();
            let variants = variants.map(|text| parse_rules(&text));
            serve(lines, |_| {
                limiter
                    .set_rules(&variants[get_next() as usize % 2])
                    .is_ok()
            });
        }
        "create" => {
            serve(lines, |_| {
                black_box(Limiter::with_rules(&parse_rules(rule), None)).is_ok()
            });
        }
        _ => serve_guard(operation, lines),
    }
}

fn serve_guard(operation: &str, lines: &[&str]) {
    let mut settings = GuardSettings::default();
    settings.breaker.force_open = operation == "guard-fallback";
    let guard = Guard::new(settings).expect("the guard's settings are invalid");
    let run_work = || black_box(Ok::<u8, ()>(1));
    match operation {
        "breaker" => {
            let breaker = Breaker::new(Default::default()).expect("the defaults are invalid");
            serve(lines, |_| {
                breaker.enter().map(|permit| permit.succeed()).is_some()
            });
        }
        "bulkhead" => {
            let bulkhead = Bulkhead::new(10);
            serve(lines, |_| bulkhead.enter().is_some());
        }
        "shedder" => {
            let shedder = limitry::LoadShedder::new();
            serve(lines, |_| shedder.acquire(Default::default()).is_ok());
        }
        "guard" => serve(lines, |_| guard.call(|_| run_work()).is_ok()),
        "guard-fallback" => serve(lines, |_| {
            guard.call_or(|_| Err(()), |_| run_work()).is_ok()
        }),
        "guard-submit" => serve(lines, |_| {
            guard.submit(move |_| run_work()).collect().is_ok()
        }),
        "guard-snapshot" => {
            assert!(guard.call(|_| run_work()).is_ok());
            serve(lines, |_| black_box(guard.snapshot()).in_flight() == 0);
        }
        _ => panic!("unknown OPERATION {operation:?}"),
    }
}

fn serve_keyed<K: AsKey + Sync>(arguments: &Arguments<'_>, keys: &[K]) {
    let &Arguments {
        operation, rule, ..
    } = arguments;
    let limiter = KeyedLimiter::with_rules(&parse_rules(rule), None).expect("RULE is invalid");
    if serve_common!(operation, limiter, keys, key, key) {
        return;
    }
    let get_next = create_counter();
    match operation {
        "check-batch" => serve_batches(keys, |batch, result| limiter.check_batch(batch, result)),
        "check-new-key" => serve(keys, |_| {
            limiter
                .check(get_next().wrapping_mul(0x9e37_79b9_7f4a_7c15))
                .is_allowed()
        }),
        "key-count" => serve(keys, |_| limiter.key_count() > 0),
        "set-rule" => {
            let variants = create_variants(rule).map(|text| parse_rules(&text));
            serve(keys, |_| {
                limiter
                    .set_rules(&variants[get_next() as usize % 2])
                    .is_ok()
            });
        }
        "check-and-reset-all" => serve(keys, |key| {
            let is_allowed = limiter.check(key).is_allowed();
            limiter.reset_all();
            is_allowed
        }),
        _ => panic!("unknown OPERATION {operation:?}"),
    }
}

fn call_outgoing(guard: &Guard, host: &str, limit: &Limit, key: impl AsKey) -> bool {
    let mut call = OutgoingCall::new(guard, host, MAX_WAIT).with_limit(limit, key, 1);
    call.enter()
        .is_ok_and(|permit| permit.leave(Outcome::Success) == Some(Outcome::Success))
}

fn serve_named<K: AsKey + Sync>(arguments: &Arguments<'_>, keys: &[K]) {
    let &Arguments {
        operation,
        rules_text,
        lines,
        ..
    } = arguments;
    let registry = Registry::new(rules_text).expect("RULES_TEXT is invalid");
    let limit = registry
        .require_limit("api")
        .expect("RULES_TEXT lacks the limit api");
    if serve_common!(operation, limit, keys, key, key) {
        return;
    }
    let guard = Guard::new(GuardSettings::default()).expect("the defaults are invalid");
    match operation {
        "check-batch" => serve_batches(keys, |batch, result| limit.check_batch(batch, result)),
        "plan-by-name" => serve(keys, |key| {
            limit.plan(black_box("pro")).check(key).is_allowed()
        }),
        "enter-all" => {
            serve(keys, |key| {
                start_entering(&[limit.claim(key, 1)]).finish().is_allowed()
            });
        }
        "client-address" => serve(lines, |line| {
            let client = limit.client_address(Some(PROXY_ADDRESS), [line.as_bytes()]);
            client.is_some_and(|address| address.is_ipv6())
        }),
        "outgoing" => serve(keys, |key| call_outgoing(&guard, HOST, &limit, key)),
        "outgoing-to-each-host" => serve(lines, |line| call_outgoing(&guard, line, &limit, line)),
        "find-limit" => serve(lines, |_| registry.require_limit("api").is_ok()),
        "metrics-text" => serve(lines, |_| !registry.metrics().is_empty()),
        "metrics-snapshot" => serve(lines, |_| !registry.snapshot().is_empty()),
        "admin" => serve(lines, |_| registry.admin("limit=api&key=alice").0 == 200),
        "reload" => {
            let variants = create_variants(rules_text);
            let get_next = create_counter();
            serve(lines, |_| {
                registry.reload(&variants[get_next() as usize % 2]).is_ok()
            });
        }
        _ => panic!("unknown OPERATION {operation:?}"),
    }
}

fn serve_target<K: AsKey + Sync>(arguments: &Arguments<'_>, keys: &[K]) {
    match arguments.target {
        "Limiter" => serve_limiter(arguments),
        "KeyedLimiter" => serve_keyed(arguments, keys),
        "Limit" => serve_named(arguments, keys),
        target => panic!("unknown TARGET {target:?}"),
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [operation, target, rule, rules_text, key_kind, requests_path] = &arguments[..] else {
        panic!("usage: operations OPERATION TARGET RULE RULES_TEXT KEY_KIND REQUESTS_FILE");
    };
    let requests_text = std::fs::read_to_string(requests_path).expect("cannot read REQUESTS_FILE");
    let lines: Vec<&str> = requests_text.lines().collect();
    let arguments = Arguments {
        operation,
        target,
        rule,
        rules_text,
        lines: &lines,
    };
    if key_kind == "ipv6" {
        let addresses: Result<Vec<IpAddr>, _> = lines.iter().map(|line| line.parse()).collect();
        serve_target(
            &arguments,
            &addresses.expect("a request is not an IP address"),
        );
    } else {
        serve_target(&arguments, &lines);
    }
}
