//! Creates each contender as a function from a key to whether it is admitted, configured as its
//! documentation advises.

use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::Duration;

use governor::middleware::StateInformationMiddleware;
use governor::{Quota, RateLimiter};
use limitry::Decision;

use crate::load::{BURST, LoadKey};

pub const HOUR: Duration = Duration::from_secs(3600);
/// The maximum number of keys that rateguard tracks.
pub const RATEGUARD_MAX_KEYS: usize = 1 << 20;

pub fn create_limitry_check<K: LoadKey>(rule: &str) -> impl Fn(&K) -> bool + Sync + use<K> {
    let rules = limitry::Rule::parse_list(rule).expect("the rules are invalid");
    let limiter = limitry::KeyedLimiter::with_rules(&rules, None).expect("too many rules");
    move |key| limiter.check(key).is_allowed()
}

pub fn create_named_limit(rule: &str) -> limitry::Limit {
    limitry::Registry::new(format!("limit.a.rules = '{rule}'"))
        .expect("the rules are invalid")
        .limit("a")
}

/// Checks each key in `batch`, and returns whether all were admitted.
#[inline]
pub fn check_batch<K: LoadKey>(limiter: &limitry::KeyedLimiter, batch: &[K]) -> bool {
    struct AllAllowed(bool);

    impl Extend<Decision> for AllAllowed {
        fn extend<I: IntoIterator<Item = Decision>>(&mut self, decisions: I) {
            self.0 &= decisions.into_iter().all(|decision| decision.is_allowed());
        }
    }

    let mut all = AllAllowed(true);
    limiter.check_batch(batch, &mut all);
    all.0
}

pub fn get_redis_url() -> String {
    std::env::var("REDIS_URL").expect("REDIS_URL is not set; run `make bench`")
}

/// Returns a quota of `burst` that refills one token per hour. From `BURST` up, that would overflow
/// governor's arithmetic, so it refills one per minute.
pub fn create_quota(burst: u32) -> Quota {
    let rate = if burst < BURST {
        Quota::per_hour
    } else {
        Quota::per_minute
    };
    rate(NonZeroU32::MIN).allow_burst(burst.try_into().expect("burst is 0"))
}

/// Returns a check on a governor with `burst` and `hasher`, in which `exhausted_keys` have no
/// tokens left.
fn create_governor_check<
    'a,
    K: LoadKey,
    S: BuildHasher + Clone + Default + Send + Sync,
    I: Iterator<Item = &'a K>,
>(
    burst: u32,
    hasher: S,
    exhausted_keys: I,
) -> impl Fn(&K) -> bool + Sync + use<K, S, I> {
    let limiter = RateLimiter::dashmap_with_hasher(create_quota(burst), hasher);
    for key in exhausted_keys {
        _ = limiter.check_key_n(key, create_quota(burst).burst_size());
    }
    move |key| limiter.check_key(key).is_ok()
}

pub fn create_governor<K: LoadKey>(burst: u32) -> impl Fn(&K) -> bool + Sync {
    create_governor_check(burst, RandomState::new(), std::iter::empty())
}

pub fn create_governor_foldhash<K: LoadKey>(burst: u32) -> impl Fn(&K) -> bool + Sync {
    create_governor_check(
        burst,
        foldhash::fast::RandomState::default(),
        std::iter::empty(),
    )
}

pub fn create_exhausted_governor<'a>(
    exhausted_keys: impl Iterator<Item = &'a String>,
) -> impl Fn(&String) -> bool + Sync {
    create_governor_check(BURST, RandomState::new(), exhausted_keys)
}

pub fn create_exhausted_governor_foldhash<'a>(
    exhausted_keys: impl Iterator<Item = &'a String>,
) -> impl Fn(&String) -> bool + Sync {
    create_governor_check(
        BURST,
        foldhash::fast::RandomState::default(),
        exhausted_keys,
    )
}

/// Returns a governor that also computes the values that tower-governor puts in its headers.
pub fn create_governor_with_state<S: BuildHasher + Clone + Default + Send + Sync>()
-> impl Fn(&String) -> bool + Sync {
    let limiter = RateLimiter::dashmap_with_hasher(create_quota(BURST), S::default())
        .with_middleware::<StateInformationMiddleware>();
    move |key| {
        let Ok(state) = limiter.check_key(key) else {
            return false;
        };
        black_box((state.quota().burst_size(), state.remaining_burst_capacity()));
        true
    }
}

/// Returns a check on a rate-net limiter with capacity for twice `key_count` keys, so that it never
/// evicts one.
pub fn create_rate_net<K: LoadKey>(
    builder: rate_net::Builder,
    key_count: usize,
) -> impl Fn(&K) -> bool + Sync {
    let limiter = builder
        .eviction(rate_net::Eviction::capacity(2 * key_count))
        .try_build()
        .expect("the quota is invalid");
    move |key| key.check_rate_net(&limiter).is_allow()
}

pub fn create_rate_net_bucket<K: LoadKey>(
    burst: u32,
    key_count: usize,
) -> impl Fn(&K) -> bool + Sync {
    create_rate_net(
        rate_net::Builder::new().quota(1, HOUR).burst(burst),
        key_count,
    )
}

/// Returns a check on a rateguard cluster of one node, on loopback. Its background task is never
/// polled, so it uses no CPU.
pub fn create_rateguard<K: LoadKey>(
    limit: rateguard::Limit,
    key_count: usize,
) -> impl Fn(&K) -> bool + Sync {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("cannot create a Tokio runtime");
    let guard = {
        let _runtime_context = runtime.enter();
        let builder = rateguard::Guard::builder()
            .bind("127.0.0.1:0")
            .default_limit(limit);
        builder
            .tracked_keys(key_count)
            .spawn()
            .expect("cannot start rateguard")
    };
    move |key| {
        let _captured_runtime = &runtime;
        key.as_text()
            .is_some_and(|key| guard.check(key).is_allowed())
    }
}
