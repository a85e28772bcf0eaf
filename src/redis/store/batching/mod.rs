//! Sends batches of requests to one primary, and delivers the replies.
//!
//! A [`link`] sends its queued requests as one [`exchange`], and a periodic [`heartbeat`]. Batches
//! that await replies are in its [`pipeline`]. After each heartbeat the link sends its part of the
//! [`backlog`], with a [`fence`] for each call whose reply was lost.

mod backlog;
mod exchange;
mod fence;
mod heartbeat;
mod link;
mod outgoing;
mod owner;
mod pacer;
mod pipeline;

pub(super) use backlog::Backlog;
pub(in crate::redis) use heartbeat::NodeCount;
pub(super) use heartbeat::{Heartbeat, Registration};
pub(super) use link::{Link, RECONNECT_INTERVAL};
pub(super) use outgoing::{FollowUp, OutgoingRequest};
pub(super) use owner::Owner;
