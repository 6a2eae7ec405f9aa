//! The commands other than `sluice run`.

pub mod as_agent;
pub mod cleanup;
pub mod cluster;
pub mod inspect;
pub mod label_nodes;
pub mod preflight;
pub mod shadow;
pub mod verify;
