// folly's token bucket as a baseline for bench.c: standalone, and in a sharded map.

#include <folly/SharedMutex.h>
#include <folly/TokenBucket.h>
#include <folly/container/F14Map.h>
#include <shared_mutex>

#define FEATURES(each) each(one) each(many) each(keyed)

constexpr double TOKENS_PER_SECOND = 1.0 / 60, BURST = 1e8, BILLION = 1e9;

// In a map, a bucket need not have a cache line to itself.
struct UnalignedPolicy : folly::TokenBucketPolicyDefault {
    using align = std::integral_constant<size_t, 0>;
};
using Bucket = folly::BasicDynamicTokenBucket<UnalignedPolicy>;

struct alignas(64) Shard {
    folly::SharedMutex mutex;
    folly::F14FastMap<std::string, Bucket> buckets;
};

static folly::TokenBucket single_bucket(BILLION, BILLION, -1e9);
static std::vector<folly::TokenBucket> limiters;
static Shard shards[64];

static void create_handles(const char *, uint64_t, bool) {
    limiters.assign(limiter_count, folly::TokenBucket(TOKENS_PER_SECOND, BURST, -1e10));
}

static void charge_key(size_t, uint64_t) {}

static bool call_one(size_t) { return single_bucket.consume(1); }
static bool call_many(size_t i) { return limiters[limiter_indexes[i]].consume(1); }

static bool call_keyed(size_t i) {
    const std::string_view key(get_request(i), key_length);
    // One hash selects the shard and finds the key.
    const auto hash = shards->buckets.prehash(key);
    size_t hash_bits;
    memcpy(&hash_bits, &hash, sizeof hash_bits);
    Shard &shard = shards[hash_bits >> 26 & 63];
    {
        const std::shared_lock read_lock(shard.mutex);
        if (const auto found = shard.buckets.find(hash, key); found != shard.buckets.end()) {
            return found->second.consume(1, TOKENS_PER_SECOND, BURST);
        }
    }
    const std::unique_lock write_lock(shard.mutex);
    return shard.buckets.try_emplace(key, -1e10).first->second.consume(1, TOKENS_PER_SECOND, BURST);
}
