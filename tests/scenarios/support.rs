//! What the scenarios of several folders share. No folder imports from another but this one.

pub mod conntrack;
pub mod contents;
pub mod direct_return;
pub mod echo;
pub mod kernel;
pub mod kube_proxy;
pub mod operator;
pub mod pair;
pub mod relay;
pub mod shell;
pub mod survey;
pub mod traffic;
