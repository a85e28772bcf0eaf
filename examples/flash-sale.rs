//! A flash sale: 10,000 buyers at once, 100 items, and a checkout that takes 1,000 buyers a second.
//!
//! `cargo run --release --features tokio --example flash-sale`

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use limitry::Limiter;
use tokio::sync::watch;
use tokio::task::JoinSet;

const BUYER_COUNT: usize = 10_000;
const ITEM_COUNT: usize = 100;

struct Sale {
    /// Admits buyers at even intervals, in order of arrival.
    queue: Limiter,
    /// A bucket that never refills.
    stock: Limiter,
    sold_out: watch::Sender<bool>,
}

impl Sale {
    /// Waits in the queue, and returns whether this buyer got an item.
    async fn buy_item(&self) -> bool {
        let mut sold_out = self.sold_out.subscribe();
        let queue_decision = tokio::select! {
            // The last buyer would wait ten seconds. Returning drops the future, which leaves the
            // queue.
            _ = sold_out.wait_for(|&sold_out| sold_out) => return false,
            queue_decision = self.queue.wait_async(1, Duration::from_secs(60)) => queue_decision,
        };
        if !queue_decision.is_allowed() {
            return false;
        }
        let stock_decision = self.stock.check();
        if stock_decision.remaining() == 0 {
            self.sold_out.send_replace(true);
        }
        stock_decision.is_allowed()
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let sale = Arc::new(Sale {
        queue: Limiter::new("leaky-bucket 1000/s".parse()?),
        stock: Limiter::new(format!("token-bucket 0/s burst {ITEM_COUNT}").parse()?),
        sold_out: watch::Sender::new(false),
    });
    let start = Instant::now();
    let mut buyers = JoinSet::new();
    for _ in 0..BUYER_COUNT {
        let sale = sale.clone();
        buyers.spawn(async move { (sale.buy_item().await, start.elapsed()) });
    }
    let results = buyers.join_all().await;

    for (has_bought, description) in [
        (true, "bought an item"),
        (false, "heard that it was sold out"),
    ] {
        let times = results
            .iter()
            .filter(|&&(result, _)| result == has_bought)
            .map(|&(_, elapsed)| elapsed);
        let max_time = times.clone().max().unwrap_or_default();
        println!(
            "{} {description}, the last after {} ms",
            times.count(),
            max_time.as_millis()
        );
    }
    Ok(())
}
