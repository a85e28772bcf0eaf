//! The load shedder, in simulations and on real threads.

mod gate;
mod guards;
mod permits;
mod scenarios;
mod server;
mod simulations;
mod simulator;
