//! Compares shared limits with redis_rate, on one server. Run it under `scripts/with-redis.sh`.

#[path = "../tests/redis/delay_proxy.rs"]
mod delay_proxy;

use std::sync::Arc;
use std::time::{Duration, Instant};

use delay_proxy::DelayProxy;
use limitry::{Decision, SharedLimiter, Source, Store, StoreSettings, check_all, check_all_async};
use limitry_benches::peers::get_redis_url;
use limitry_benches::program::Program;
use limitry_benches::report::{find_min, report_max_target, report_min_target};
use limitry_benches::timing::{compute_median, is_selected};

const ROUND_COUNT: usize = 5;
const TRIAL_DURATION: Duration = Duration::from_millis(600);
/// Only one call in this many is timed, since timing would be most of the cost of a cached denial.
const CALLS_PER_SAMPLE: usize = 16;
const UNLIMITED_BURST: u64 = 1_000_000_000;
const CONTENDERS: [&str; 6] = [
    "Rust",
    "Rust, async",
    "Go",
    "redis_rate",
    "redis_rate, pipelined",
    "rueidis",
];

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    key_count: usize,
    burst: u64,
    caller_count: usize,
    /// With 2, each call checks its key and a site-wide key. The peer makes two calls for that,
    /// which are not atomic.
    limit_count: usize,
    /// The delay that a proxy adds to each round trip.
    delay: Option<Duration>,
    /// The minimum speed over redis_rate, and over redis_rate with auto-pipelining.
    targets: [Option<f64>; 2],
}

const LOADS: [Load; 6] = [
    Load {
        name: "Redis, 100k keys",
        key_count: 100_000,
        burst: UNLIMITED_BURST,
        caller_count: 64,
        limit_count: 1,
        delay: None,
        targets: [Some(3.5), Some(2.0)],
    },
    Load {
        name: "Redis, one hot key",
        key_count: 1,
        burst: UNLIMITED_BURST,
        caller_count: 64,
        limit_count: 1,
        delay: None,
        targets: [Some(5.0), None],
    },
    Load {
        name: "Redis, a denied flood",
        key_count: 1,
        burst: 1,
        caller_count: 64,
        limit_count: 1,
        delay: None,
        targets: [Some(50.0), None],
    },
    Load {
        name: "Redis, a lone caller",
        key_count: 100_000,
        burst: UNLIMITED_BURST,
        caller_count: 1,
        limit_count: 1,
        delay: None,
        targets: [Some(0.95), None],
    },
    Load {
        name: "Redis, 1 ms away",
        key_count: 100_000,
        burst: UNLIMITED_BURST,
        caller_count: 64,
        limit_count: 1,
        delay: Some(Duration::from_millis(1)),
        targets: [None, None],
    },
    Load {
        name: "Redis, two limits at once",
        key_count: 100_000,
        burst: UNLIMITED_BURST,
        caller_count: 64,
        limit_count: 2,
        delay: None,
        targets: [None, None],
    },
];

/// One caller's position in the keys, and its latency samples from the current trial.
struct Caller {
    key_index: usize,
    samples: Vec<Duration>,
}

struct LimitryClient {
    limiter: SharedLimiter,
    site: Option<SharedLimiter>,
    keys: Vec<String>,
    /// Whether every call must be admitted, or else denied.
    expected: bool,
}

impl LimitryClient {
    fn get_next_key(&self, caller: &mut Caller) -> &str {
        caller.key_index += 1;
        &self.keys[caller.key_index % self.keys.len()]
    }

    fn check(&self, key: &str) -> Decision {
        match &self.site {
            Some(site) => check_all(&[site.claim("all", 1), self.limiter.claim(key, 1)]),
            None => self.limiter.check(key),
        }
    }

    async fn check_async(&self, key: &str) -> Decision {
        match &self.site {
            Some(site) => {
                check_all_async(&[site.claim("all", 1), self.limiter.claim(key, 1)]).await
            }
            None => self.limiter.check_async(key, 1).await,
        }
    }

    fn assert_expected(&self, decision: Decision) {
        assert!(decision.is_allowed() == self.expected && decision.source() == Source::Redis);
    }

    fn call_until(&self, mut caller: Caller, end: Instant) -> Caller {
        while let start = Instant::now()
            && start < end
        {
            self.assert_expected(self.check(self.get_next_key(&mut caller)));
            caller.samples.push(start.elapsed());
            for _ in 1..CALLS_PER_SAMPLE {
                self.assert_expected(self.check(self.get_next_key(&mut caller)));
            }
        }
        caller
    }

    async fn call_async_until(self: Arc<Self>, mut caller: Caller, end: Instant) -> Caller {
        while let start = Instant::now()
            && start < end
        {
            for call in 0..CALLS_PER_SAMPLE {
                self.assert_expected(self.check_async(self.get_next_key(&mut caller)).await);
                if call == 0 {
                    caller.samples.push(start.elapsed());
                }
            }
        }
        caller
    }
}

/// Returns a function that runs one trial of the contender `name` on `load`, against the Redis at
/// `url`. The function returns its call count and the 99th percentile of their latency.
fn create_contender(
    name: &'static str,
    load: Load,
    url: &str,
) -> Box<dyn FnMut() -> (u64, Duration)> {
    if !name.starts_with("Rust") {
        let numbers = [
            load.key_count as u64,
            load.burst,
            load.caller_count as u64,
            load.limit_count as u64,
        ]
        .map(|number| number.to_string());
        let mut program = Program::start_with_environment(
            "bench-go-shared",
            &[name, &numbers[0], &numbers[1], &numbers[2], &numbers[3]],
            &[("REDIS_URL", url)],
        );
        return Box::new(move || {
            let response = program.send_command(&TRIAL_DURATION.as_millis().to_string());
            (response[0], Duration::from_nanos(response[1]))
        });
    }
    let mut settings = StoreSettings::default();
    settings.deadline = Duration::from_secs(5);
    let store = Store::with_settings(url, settings).expect("cannot create the store");
    let rule = format!("token-bucket 1/h burst {}", load.burst)
        .parse()
        .expect("the rule is invalid");
    let format_key = |number: usize| {
        format!(
            "customer:{:016x}",
            (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        )
    };
    let client = Arc::new(LimitryClient {
        limiter: SharedLimiter::new(&store, "api", &[rule]).expect("cannot create the limiter"),
        site: (load.limit_count > 1).then(|| {
            SharedLimiter::new(&store, "site", &[rule]).expect("cannot create the limiter")
        }),
        keys: (0..load.key_count).map(format_key).collect(),
        expected: load.burst > 1,
    });
    let _ = client.limiter.check(&client.keys[0]);
    let runtime = tokio::runtime::Runtime::new().expect("cannot create a Tokio runtime");
    let mut key_indexes: Vec<_> = (0..load.caller_count)
        .map(|caller| caller * load.key_count / load.caller_count)
        .collect();
    Box::new(move || {
        let end = Instant::now() + TRIAL_DURATION;
        let callers = key_indexes.iter().map(|&key_index| Caller {
            key_index,
            samples: Vec::new(),
        });
        let callers: Vec<Caller> = if name == "Rust" {
            let threads: Vec<_> = callers
                .zip(std::iter::repeat(client.clone()))
                .map(|(caller, client)| std::thread::spawn(move || client.call_until(caller, end)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a caller panicked"))
                .collect()
        } else {
            let tasks: Vec<_> = callers
                .map(|caller| runtime.spawn(client.clone().call_async_until(caller, end)))
                .collect();
            tasks
                .into_iter()
                .map(|task| runtime.block_on(task).expect("a caller panicked"))
                .collect()
        };
        key_indexes = callers.iter().map(|caller| caller.key_index).collect();
        let mut samples: Vec<_> = callers
            .into_iter()
            .flat_map(|caller| caller.samples)
            .collect();
        let tail_index = samples.len() * 99 / 100;
        (
            (samples.len() * CALLS_PER_SAMPLE) as u64,
            *samples.select_nth_unstable(tail_index).1,
        )
    })
}

struct Server(redis::Connection);

impl Server {
    fn connect(url: &str) -> Self {
        Self(
            redis::Client::open(url)
                .and_then(|client| client.get_connection())
                .expect("cannot connect to Redis"),
        )
    }

    fn sum_info_fields(&mut self, fields: &[&str]) -> f64 {
        let info: redis::InfoDict = redis::cmd("INFO").query(&mut self.0).expect("INFO failed");
        fields
            .iter()
            .map(|field| info.get::<f64>(field).expect("INFO lacks a field"))
            .sum()
    }

    fn get_cpu_seconds(&mut self) -> f64 {
        self.sum_info_fields(&["used_cpu_sys", "used_cpu_user"])
    }

    fn run_command<T: redis::FromRedisValue>(&mut self, command: &str) -> T {
        redis::cmd(command)
            .query(&mut self.0)
            .expect("a Redis command failed")
    }
}

fn report_load(load: Load, server: &mut Server) {
    server.run_command::<()>("FLUSHALL");
    let port = get_redis_url()
        .rsplit(':')
        .next()
        .and_then(|port| port.parse().ok())
        .expect("REDIS_URL has no port");
    let proxy = load.delay.map(|delay| DelayProxy::new(port, delay));
    let url = proxy
        .as_ref()
        .map_or_else(get_redis_url, |proxy| proxy.url.clone());
    let mut contenders = CONTENDERS.map(|name| create_contender(name, load, &url));
    // For each contender and round: the calls per second, the 99th percentile in µs, and Redis's
    // CPU time per call in µs.
    let mut results = CONTENDERS.map(|_| [const { Vec::new() }; 3]);
    for round in 0..=ROUND_COUNT {
        for (run_trial, [rates, tails, costs]) in contenders.iter_mut().zip(&mut results) {
            let initial_cpu_seconds = server.get_cpu_seconds();
            let start = Instant::now();
            let (call_count, tail) = run_trial();
            // Round 0 is the warm-up.
            if round > 0 {
                rates.push(call_count as f64 / start.elapsed().as_secs_f64());
                tails.push(tail.as_secs_f64() * 1e6);
                costs.push(
                    (server.get_cpu_seconds() - initial_cpu_seconds) * 1e6 / call_count as f64,
                );
            }
        }
    }
    println!("\n### {}\n", load.name);
    println!(
        "| Caller | Calls a second | Over redis_rate | Over it pipelined | Over rueidis | p99, µs | Redis CPU a call, µs |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let get_speed_ratio = |index: usize, peer: usize| {
        compute_median(
            results[index][0]
                .iter()
                .zip(&results[peer][0])
                .map(|(rate, peer_rate)| rate / peer_rate)
                .collect(),
        )
    };
    for (index, name) in CONTENDERS.iter().enumerate() {
        let [rate, tail, cost] = results[index].clone().map(compute_median);
        println!(
            "| {name} | {rate:.0} | {:.2}x | {:.2}x | {:.2}x | {tail:.1} | {cost:.3} |",
            get_speed_ratio(index, 3),
            get_speed_ratio(index, 4),
            get_speed_ratio(index, 5)
        );
    }
    for (peer, target) in [3, 4].into_iter().zip(load.targets) {
        let worst = find_min(&[0, 1, 2].map(|index| get_speed_ratio(index, peer)));
        if let Some(target) = target {
            report_min_target(
                &format!("Speed over {}, worst caller", CONTENDERS[peer]),
                worst,
                target,
            );
        }
    }
    if proxy.is_some() {
        let round_trip_us = measure_round_trip_us(&url);
        let get_tail_us = |index: usize| compute_median(results[index][1].clone());
        let worst = [0, 1, 2].map(get_tail_us).into_iter().reduce(f64::max);
        println!("- A lone `PING` takes {round_trip_us:.0} µs");
        report_max_target(
            "p99 in round trips, worst caller",
            worst.map(|worst| worst / round_trip_us),
            1.5,
        );
        report_max_target(
            "p99 over redis_rate's, worst caller",
            worst.map(|worst| worst / get_tail_us(3)),
            1.0,
        );
    }
}

/// Returns the median time of a `PING` to the Redis at `url`.
fn measure_round_trip_us(url: &str) -> f64 {
    let mut server = Server::connect(url);
    let ping = |_| {
        let start = Instant::now();
        server.run_command::<()>("PING");
        start.elapsed().as_secs_f64() * 1e6
    };
    compute_median((0..201).map(ping).collect())
}

fn measure_bytes_per_key(name: &'static str, server: &mut Server) -> f64 {
    server.run_command::<()>("FLUSHALL");
    let mut run_trial = create_contender(name, LOADS[0], &get_redis_url());
    let initial_bytes = server.sum_info_fields(&["used_memory_dataset", "used_memory_overhead"]);
    while server.run_command::<usize>("DBSIZE") < LOADS[0].key_count {
        run_trial();
    }
    drop(run_trial);
    // Redis finishes resizing its hash tables in the background.
    std::thread::sleep(Duration::from_secs(1));
    (server.sum_info_fields(&["used_memory_dataset", "used_memory_overhead"]) - initial_bytes)
        / LOADS[0].key_count as f64
}

fn main() {
    let mut server = Server::connect(&get_redis_url());
    for load in LOADS {
        if is_selected(load.name) {
            report_load(load, &mut server);
        }
    }
    if is_selected("Redis, memory") {
        let [limitry_bytes, peer_bytes] =
            ["Go", "redis_rate"].map(|name| measure_bytes_per_key(name, &mut server));
        println!(
            "\n### Redis, memory\n\n- Bytes a key in Redis: {limitry_bytes:.0}, and {peer_bytes:.0} for redis_rate"
        );
    }
}
