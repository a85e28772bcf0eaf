//! Nodes check, reserve, settle and hold permits while Redis fails over, restarts, is suspended and
//! runs out of memory. The totals in Redis must then equal the sum of the decisions that the
//! callers received.
//!
//! Replication is asynchronous, so each failover first waits for the replica. Writes that Redis
//! itself loses are outside limitry's guarantee.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use limitry::{LimitPermit, SharedLimiter, Source, Store, StoreSettings};

use crate::server::Server;

const NODE_COUNT: usize = 3;
const THREADS_PER_NODE: usize = 3;
const KEY_COUNT: usize = 200;
/// Large enough that no call is denied. Less than one token refills during a run.
const BURST: u64 = 1_000_000_000;
const MAX_PERMITS: usize = 3000;
/// Permits are taken for this key alone, and there are enough of them for a permit set.
const PERMIT_KEY: &str = "permits";
const PERMITS_PER_THREAD: usize = 30;
/// How long after recovery Redis may lack a change.
const MAX_SYNC_TIME: Duration = Duration::from_secs(5);

/// The sums of the decisions that the callers received.
struct Totals {
    usage_by_key: Vec<AtomicU64>,
    call_count: AtomicU64,
    fallback_count: AtomicU64,
}

fn connect(url: &str, settings: StoreSettings) -> (Store, SharedLimiter) {
    let store = Store::with_settings(url, settings).expect("cannot create the store");
    let rules = [
        format!("token-bucket 1/365days burst {BURST}"),
        format!("in-flight {MAX_PERMITS}"),
    ];
    let rules = rules.map(|rule| rule.parse().expect("the rule is invalid"));
    let limiter = SharedLimiter::new(&store, "audit", &rules).expect("cannot create the limiter");
    (store, limiter)
}

/// Makes calls until `should_stop` is set, settles the open reservations, and returns the permits
/// that are still held.
fn make_calls<'a>(
    limiter: &'a SharedLimiter,
    totals: &Totals,
    should_stop: &AtomicBool,
) -> Vec<LimitPermit<'a>> {
    let mut permits = Vec::new();
    let mut reservations = Vec::new();
    let settle = |(key, reservation): (usize, _)| {
        // The estimate is 100, so this is a cancellation, a refund or an overrun.
        let actual_cost = [0, fastrand::u64(..200)][fastrand::usize(..2)];
        limiter.settle(reservation, actual_cost);
        totals.usage_by_key[key].fetch_add(actual_cost, Relaxed);
    };
    while !should_stop.load(Relaxed) {
        let key = fastrand::usize(..KEY_COUNT);
        let decision = match fastrand::u8(..3) {
            0 => {
                let cost = fastrand::u64(1..10);
                totals.usage_by_key[key].fetch_add(cost, Relaxed);
                limiter.check_n(key as u64, cost)
            }
            1 => {
                let reservation = limiter.reserve(key as u64, 100, Duration::ZERO);
                let decision = reservation.decision();
                reservations.push((key, reservation));
                decision
            }
            _ => {
                let permit = limiter
                    .enter(PERMIT_KEY, 0)
                    .expect("PERMIT_KEY has no free permit");
                let decision = permit.decision();
                permits.push(permit);
                decision
            }
        };
        assert!(decision.is_allowed(), "{decision:?}");
        totals.call_count.fetch_add(1, Relaxed);
        totals
            .fallback_count
            .fetch_add((decision.source() == Source::Fallback).into(), Relaxed);
        if reservations.len() > 100 {
            settle(reservations.swap_remove(fastrand::usize(..reservations.len())));
        }
        if permits.len() > PERMITS_PER_THREAD {
            drop(permits.swap_remove(fastrand::usize(..permits.len())));
        }
        sleep(Duration::from_micros(fastrand::u64(..4000)));
    }
    for reservation in reservations {
        settle(reservation);
    }
    permits
}

#[track_caller]
fn wait_until(condition_name: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "timed out waiting for {condition_name}"
        );
        sleep(Duration::from_millis(5));
    }
}

fn get_replication_field(server: &Server, name: &str) -> String {
    let info: String = server.query("INFO replication");
    let value = info
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_default().into()
}

fn sleep_random_duration() {
    sleep(Duration::from_millis(fastrand::u64(
        10..[200, 3000][fastrand::usize(..2)],
    )));
}

struct Deployment {
    primary: Server,
    replica: Server,
    sentinel: Server,
}

impl Deployment {
    fn start() -> Self {
        let settings = "appendonly yes\nappendfsync no\nrepl-diskless-sync-delay 0";
        let primary = Server::start(&[settings]);
        let replica = Server::start(&[settings, &format!("replicaof 127.0.0.1 {}", primary.port)]);
        // The long timeout means that the sentinel fails over only on a `SENTINEL FAILOVER`
        // command.
        let monitor = format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 600000",
            primary.port
        );
        Self {
            sentinel: Server::start(&[&monitor]),
            primary,
            replica,
        }
    }

    fn fail_over(&mut self) {
        wait_until("replication", || {
            get_replication_field(&self.replica, "master_link_status") == "up"
        });
        self.primary.execute("CLIENT PAUSE 60000 WRITE");
        let get_offset = |server| get_replication_field(server, "master_repl_offset");
        wait_until("the replica", || {
            get_offset(&self.primary) == get_offset(&self.replica)
        });
        self.primary.kill();
        sleep_random_duration();
        let mut connection = self.sentinel.connection();
        let port = self.replica.port;
        wait_until("a failover", || {
            redis::cmd("SENTINEL")
                .arg(("FAILOVER", "main"))
                .exec(&mut connection)
                .is_ok()
        });
        wait_until("the promotion", || {
            self.sentinel
                .query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main")
                .1
                == port
        });
        std::mem::swap(&mut self.primary, &mut self.replica);
        // The old primary must reject writes after its restart.
        let path = self.replica.path("conf");
        let configuration = std::fs::read_to_string(&path).expect("cannot read the configuration");
        std::fs::write(
            path,
            format!("{configuration}\nreplicaof 127.0.0.1 {port}\n"),
        )
        .expect("cannot write the configuration");
        self.replica.restart();
    }

    /// Injects the kind of fault that `number` selects, and waits until the primary has recovered.
    fn inject_fault(&mut self, number: u64) {
        match number % 5 {
            0 => self.fail_over(),
            1 => {
                self.primary.suspend();
                sleep_random_duration();
                self.primary.resume();
            }
            2 => {
                // The restart loses the commands that the suspended server has not read.
                self.primary.suspend();
                sleep_random_duration();
                self.primary.restart();
            }
            3 => {
                self.primary.execute("CONFIG SET maxmemory 1");
                sleep_random_duration();
                self.primary.execute("CONFIG SET maxmemory 0");
            }
            _ => self.primary.execute("CLIENT KILL TYPE normal"),
        }
        let mut connection = self.primary.connection();
        wait_until("the primary's data", || {
            redis::cmd("DBSIZE").exec(&mut connection).is_ok()
        });
    }
}

pub fn run(duration: Duration) {
    let mut deployment = Deployment::start();
    let url = format!("{}?sentinel=main", deployment.sentinel.url());
    let nodes: Vec<_> = (0..NODE_COUNT)
        .map(|_| connect(&url, StoreSettings::default()))
        .collect();
    let totals = Totals {
        usage_by_key: (0..KEY_COUNT).map(|_| AtomicU64::new(0)).collect(),
        call_count: AtomicU64::new(0),
        fallback_count: AtomicU64::new(0),
    };
    let should_stop = AtomicBool::new(false);
    let start = Instant::now();
    let mut fault_count = 0;
    let permits: Vec<_> = thread::scope(|scope| {
        let limiters = nodes
            .iter()
            .flat_map(|(_, limiter)| [limiter; THREADS_PER_NODE]);
        let callers: Vec<_> = limiters
            .map(|limiter| scope.spawn(|| make_calls(limiter, &totals, &should_stop)))
            .collect();
        let faults = scope.spawn(|| {
            while start.elapsed() < duration {
                sleep_random_duration();
                deployment.inject_fault(fault_count);
                fault_count += 1;
            }
            // The last calls are made in an outage, so no later call can trigger the sync of their
            // usage.
            deployment.primary.kill();
            sleep(Duration::from_secs(1));
        });
        let fault_result = faults.join();
        should_stop.store(true, Relaxed);
        fault_result.expect("the fault injector panicked");
        callers
            .into_iter()
            .flat_map(|caller| caller.join().expect("a caller panicked"))
            .collect()
    });
    deployment.primary.restart();

    let mut settings = StoreSettings::default();
    settings.deadline = Duration::from_secs(10);
    let (observer_store, observer) = connect(&url, settings);
    wait_until("recovery", || observer_store.health().problem.is_none());
    let recovered_at = Instant::now();
    let list_differences = || -> Vec<_> {
        let find_difference = |(key, expected): (usize, &AtomicU64)| {
            let usage = BURST - observer.peek(key as u64).remaining();
            let expected = expected.load(Relaxed);
            (usage != expected).then_some((key, usage, expected))
        };
        totals
            .usage_by_key
            .iter()
            .enumerate()
            .filter_map(find_difference)
            .collect()
    };
    while !list_differences().is_empty() && recovered_at.elapsed() < MAX_SYNC_TIME {}
    let sync_time = recovered_at.elapsed();
    sleep(Duration::from_secs(1));
    let free_permits: Vec<_> = std::iter::from_fn(|| observer.enter(PERMIT_KEY, 0).ok()).collect();

    let [call_count, fallback_count] =
        [&totals.call_count, &totals.fallback_count].map(|count| count.load(Relaxed));
    println!(
        "audit: {fault_count} faults, {} of them failovers; {call_count} calls, {fallback_count} on the fallback",
        fault_count.div_ceil(5)
    );
    assert_eq!(
        list_differences(),
        [],
        "keys whose usage in Redis differs from the callers' totals"
    );
    assert_eq!(
        MAX_PERMITS - free_permits.len(),
        permits.len(),
        "the permit count in Redis differs from the number of permits held"
    );
    assert!(
        fallback_count > 0,
        "the run was too short for the fallback to decide anything"
    );
    println!(
        "audit: {KEY_COUNT} totals and {} permits were exact {sync_time:.1?} after recovery",
        permits.len()
    );
}
