//! The code that the benchmarks share: the requests, the peer limiters, the timing and the report.

pub mod contender;
pub mod floor;
pub mod load;
pub mod peers;
pub mod program;
pub mod report;
pub mod runner;
pub mod scc_gcra;
pub mod timing;
pub mod web;
