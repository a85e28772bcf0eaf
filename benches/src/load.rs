//! The rules and the request sequences that every contender runs.

use std::collections::HashMap;

use limitry::AsKey;
use tempfile::NamedTempFile;

use crate::contender::Contender;

/// A rule that admits every call, even on the hottest key, and under which every key stays live.
pub const RULE: &str = "token-bucket 1/min burst 100000000";
pub const TWO_RULES: &str = "token-bucket 1/min burst 100000000; token-bucket 1/h burst 100000000";
pub const BURST: u32 = 100_000_000;
/// The rule of an unkeyed limiter, which refills faster than calls can consume.
pub const SINGLE_LIMITER_RULE: &str = "token-bucket 1000000000/s";
pub const BATCH_SIZE: usize = 32;

/// The minimum length of a request sequence, which is too long for a branch predictor to learn.
const MIN_REQUEST_COUNT: usize = 1 << 18;

/// A key type that every contender accepts.
pub trait LoadKey: AsKey + Clone + Eq + std::hash::Hash + Send + Sync + 'static {
    const NAME: &'static str;
    fn from_number(number: usize) -> Self;
    fn check_rate_net(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision;
    fn as_text(&self) -> Option<&str>;
}

fn scramble_number(number: usize) -> u64 {
    fastrand::Rng::with_seed(number as u64).u64(..)
}

impl LoadKey for u64 {
    const NAME: &'static str = "u64";

    fn from_number(number: usize) -> Self {
        scramble_number(number)
    }

    #[inline]
    fn check_rate_net(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision {
        limiter.check(*self)
    }

    fn as_text(&self) -> Option<&str> {
        None
    }
}

impl LoadKey for String {
    const NAME: &'static str = "text";

    /// Returns a key of 25 bytes.
    fn from_number(number: usize) -> Self {
        format!("customer:{:016x}", scramble_number(number))
    }

    /// Uses `check_bytes`, which borrows the key. `check` would copy it to the heap.
    #[inline]
    fn check_rate_net(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision {
        limiter.check_bytes(self)
    }

    #[inline]
    fn as_text(&self) -> Option<&str> {
        Some(self)
    }
}

/// Returns requests for `key_count` keys, equally often and in random order. The requests are
/// stored in that order, as arriving requests are, so that reading a key causes no cache miss.
pub fn create_requests<K: LoadKey>(key_count: usize) -> Vec<K> {
    let mut key_indexes: Vec<usize> = (0..key_count.max(MIN_REQUEST_COUNT))
        .map(|index| index % key_count)
        .collect();
    fastrand::Rng::with_seed(7).shuffle(&mut key_indexes);
    key_indexes.into_iter().map(K::from_number).collect()
}

/// Returns requests in which the frequency of the `n`th of `key_count` keys is proportional to
/// `1/n`, as in Zipf's law.
pub fn create_zipf_requests(key_count: usize) -> Vec<String> {
    let rng = &mut fastrand::Rng::with_seed(7);
    (0..2 * key_count)
        .map(|_| String::from_number((key_count as f64).powf(rng.f64()) as usize))
        .collect()
}

/// Returns requests of which 90% have a key that begins with `x`. Every contender exhausts those
/// keys before it is timed.
pub fn create_mostly_denied_requests() -> Vec<String> {
    let rng = &mut fastrand::Rng::with_seed(7);
    let mark_exhausted = |key: String| {
        if rng.u8(..10) > 0 {
            key.replacen('c', "x", 1)
        } else {
            key
        }
    };
    create_requests(1000)
        .into_iter()
        .map(mark_exhausted)
        .collect()
}

/// Returns requests with 1 KB keys. They are few enough to stay in the CPU cache, as a request that
/// was just read would.
pub fn create_long_requests() -> Vec<String> {
    create_requests::<String>(250)
        .iter()
        .take(500)
        .map(|key| format!("{key:->1024}"))
        .collect()
}

/// Requests that are also in a file, one per line, for the contenders in other languages.
pub struct SavedRequests {
    pub requests: Vec<String>,
    /// The index of each request's key, which is below `key_count`. Indexes are assigned in
    /// arbitrary order.
    pub key_indexes: Vec<usize>,
    pub key_count: usize,
    file: NamedTempFile,
}

impl SavedRequests {
    pub fn new(requests: Vec<String>) -> Self {
        let file = NamedTempFile::new().expect("cannot create a temporary file");
        std::fs::write(&file, requests.join("\n") + "\n").expect("cannot write the requests file");
        let mut index_by_key: HashMap<&str, usize> =
            requests.iter().map(|key| (key.as_str(), 0)).collect();
        for (index, entry) in index_by_key.values_mut().enumerate() {
            *entry = index;
        }
        let key_indexes = requests
            .iter()
            .map(|key| index_by_key[key.as_str()])
            .collect();
        let key_count = index_by_key.len();
        Self {
            requests,
            key_indexes,
            key_count,
            file,
        }
    }

    /// Returns the requests whose keys must be exhausted before timing.
    pub fn iter_exhausted_keys(&self) -> impl Iterator<Item = &String> {
        self.requests.iter().filter(|key| key.starts_with('x'))
    }

    /// Starts `program` with the three given arguments, `max_keys` and the path of the requests
    /// file.
    pub fn start_contender<'a>(
        &self,
        name: &'static str,
        program: &str,
        [implementation, feature, rule]: [&str; 3],
        max_keys: usize,
    ) -> Contender<'a> {
        Contender::from_program(
            name,
            program,
            &[
                implementation,
                feature,
                rule,
                &max_keys.to_string(),
                &self.file.path().to_string_lossy(),
            ],
        )
    }
}

/// Formats `number` in thousands or millions, such as `1k` or `10M`.
pub fn format_count(number: usize) -> String {
    match number {
        1_000_000.. => format!("{}M", number / 1_000_000),
        _ => format!("{}k", number / 1000),
    }
}
