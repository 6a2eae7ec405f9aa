//! Kubernetes objects, and how they reach the agents.

pub mod api_server;
pub mod sentinel;
pub mod service;
pub mod store;
