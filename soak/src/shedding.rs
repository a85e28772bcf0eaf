//! Overloads a load shedder with calls that succeed, fail, panic and are cancelled at any point, on
//! threads and through the tower layer. No permit may leak.

use std::convert::Infallible;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::{Request, Response};
use limitry::{Acquisition, Key, LoadShedder, PermitRequest, Priority, ShedderLayer};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tower::{Layer, ServiceExt};

const THREAD_COUNT: usize = 16;
const TASK_COUNT: usize = 300;
const WORKER_COUNT: usize = 8;
const ROUND_DURATION: Duration = Duration::from_secs(2);
const PRIORITIES: [Priority; 3] = [Priority::High, Priority::Normal, Priority::Low];

fn generate_duration(max_micros: u64) -> Duration {
    Duration::from_micros(fastrand::u64(..max_micros))
}

fn run_blocking_calls(shedder: &LoadShedder, deadline: Instant, panic_count: &AtomicU64) {
    while Instant::now() < deadline {
        let acquisition = shedder.start_acquiring(PermitRequest {
            tenant: Some(Key::Integer(fastrand::u64(..1000))),
            priority: PRIORITIES[fastrand::usize(..3)],
            timeout: fastrand::bool().then(|| generate_duration(20_000)),
        });
        let result = match acquisition {
            Acquisition::Ready(result) => result,
            Acquisition::Waiting(_) if fastrand::u8(..4) == 0 => continue,
            Acquisition::Waiting(query) => query.finish(),
        };
        let Ok(permit) = result else {
            std::thread::sleep(generate_duration(2000));
            continue;
        };
        std::thread::sleep(generate_duration(2000));
        match fastrand::u8(..8) {
            0 => permit.fail(),
            1 => permit.discard(),
            2 => {
                let owned_permit = permit.into_owned();
                let thread = std::thread::spawn(move || {
                    let _permit = owned_permit;
                    resume_unwind(Box::new(()))
                });
                assert!(thread.join().is_err());
                panic_count.fetch_add(1, Relaxed);
            }
            _ => drop(permit),
        }
    }
}

/// Returns the numbers of requests that were cancelled and that panicked.
async fn run_requests(layer: ShedderLayer, workers: Arc<Semaphore>, deadline: Instant) -> [u64; 2] {
    let service = layer.layer(tower::service_fn(move |_: Request<()>| {
        let workers = workers.clone();
        async move {
            let _worker = workers.acquire().await;
            tokio::time::sleep(generate_duration(3000)).await;
            if fastrand::u8(..16) == 0 {
                resume_unwind(Box::new(()));
            }
            Ok::<_, Infallible>(Response::new(()))
        }
    }));
    let [mut cancelled_count, mut panic_count] = [0; 2];
    while Instant::now() < deadline {
        let task = tokio::spawn(service.clone().oneshot(Request::new(())));
        tokio::time::sleep(generate_duration(15_000)).await;
        if fastrand::bool() {
            task.abort();
        }
        match task.await {
            Err(error) if error.is_panic() => panic_count += 1,
            Err(_) => cancelled_count += 1,
            Ok(_) => {}
        }
    }
    [cancelled_count, panic_count]
}

pub fn run(duration: Duration) {
    let shedder = LoadShedder::new();
    let layer =
        ShedderLayer::new(shedder.clone()).with_priority(|_| PRIORITIES[fastrand::usize(..3)]);
    let workers = Arc::new(Semaphore::new(WORKER_COUNT));
    let runtime = tokio::runtime::Runtime::new().expect("cannot start tokio");
    let panic_count = AtomicU64::new(0);
    let mut cancelled_count = 0;
    let start = Instant::now();
    while start.elapsed() < duration {
        let deadline = Instant::now() + ROUND_DURATION;
        std::thread::scope(|scope| {
            for _ in 0..THREAD_COUNT {
                scope.spawn(|| run_blocking_calls(&shedder, deadline, &panic_count));
            }
            let results = runtime.block_on(async {
                let start_task = |_| run_requests(layer.clone(), workers.clone(), deadline);
                JoinSet::from_iter((0..TASK_COUNT).map(start_task))
                    .join_all()
                    .await
            });
            for [cancelled, panicked] in results {
                cancelled_count += cancelled;
                panic_count.fetch_add(panicked, Relaxed);
            }
        });
        let snapshot = shedder.snapshot();
        assert_eq!(
            (snapshot.in_flight, snapshot.queue_length),
            (0, 0),
            "{snapshot:?}"
        );
    }
    let snapshot = shedder.snapshot();
    let panic_count = panic_count.into_inner();
    assert!(snapshot.shed_count > 0 && cancelled_count > 0 && panic_count > 0);
    println!(
        "shedding: {} calls admitted and {} shed, with {cancelled_count} cancellations and \
         {panic_count} panics. No permit or waiter was left after any round",
        snapshot.admitted_count, snapshot.shed_count
    );
}
