//! Named limits and load shedders as tower layers, for incoming and for outgoing requests.

mod admin;
mod admission;
mod body;
mod charge;
mod connect;
mod consumption;
mod denial;
mod extractor;
mod layer;
mod named_headers;
mod outer_layers;
mod outgoing;
mod replay;
mod request_admission;
mod response;
mod service;
mod settings;
mod shedding;

pub use admin::AdminService;
pub use body::LimitBody;
pub use denial::Refusal;
pub use layer::LimitLayer;
pub use outgoing::{OutgoingError, OutgoingLayer, OutgoingService};
pub use request_admission::RequestAdmission;
pub use service::{LimitFuture, LimitService};
pub use shedding::{ShedderLayer, ShedderService};
