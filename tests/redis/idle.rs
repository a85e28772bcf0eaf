//! A node that has no calls sends Redis little, and is still counted.

use limitry::{SharedLimiter, Store};

use crate::server::Server;
use crate::support::secs;
use crate::{connect, parse_rules, wait_until, wait_until_down};

fn create_three_limiters(store: &Store) -> [SharedLimiter; 3] {
    ["a", "b", "c"]
        .map(|name| SharedLimiter::new(store, name, &parse_rules("token-bucket 120/min")).unwrap())
}

#[test]
fn an_idle_node_makes_few_calls_and_keeps_its_share_right() {
    let mut server = Server::start(&[]);
    let count_calls = |server: &Server| [server.count_calls("eval"), server.count_calls("evalsha")];
    let idle_store = connect(&server.url());
    let idle_limiters = create_three_limiters(&idle_store);
    std::thread::sleep(secs(3.0));
    let [old_source_count, old_hash_count] = count_calls(&server);
    std::thread::sleep(secs(7.0));
    let [source_count, hash_count] = count_calls(&server);
    assert_eq!(source_count, old_source_count);
    assert!(
        (1..=2).contains(&(hash_count - old_hash_count)),
        "{old_hash_count} to {hash_count}"
    );

    // Another node counts the idle one at once, and the idle one learns of it with its first call.
    let busy_store = connect(&server.url());
    let busy_limiters = create_three_limiters(&busy_store);
    std::thread::sleep(secs(2.5));
    assert_eq!(busy_store.health().nodes, 2);
    assert!(idle_limiters[0].check("key").is_allowed());
    assert!(wait_until("the count", || idle_store.health().nodes == 2) < secs(2.0));

    // A node that closes is not counted for the rest of its idle interval.
    std::thread::sleep(secs(2.5));
    idle_store.close();
    let has_left = || busy_limiters[0].peek("key").is_allowed() && busy_store.health().nodes == 1;
    assert!(wait_until("the departure", has_left) < secs(3.0));
    server.kill();
    wait_until_down(&busy_store);
}

#[test]
fn a_busy_node_keeps_counting_an_idle_one_when_redis_loses_the_lists() {
    let server = Server::start(&[]);
    let stores = [(); 2].map(|()| connect(&server.url()));
    let limiters = stores.each_ref().map(create_three_limiters);
    std::thread::sleep(secs(3.5));
    server.execute("FLUSHALL");
    for _ in 0..80 {
        assert!(limiters[0][0].peek("key").is_allowed());
        assert_eq!(stores[0].health().nodes, 2);
        std::thread::sleep(secs(0.1));
    }
}
