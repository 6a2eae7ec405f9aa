//! What a user of a Service can observe, on every network and with every proxy.
//!
//! Tests are named `NETWORK::PROXY::FAMILY::SCENARIO`, and any part of a name selects them:
//! `cargo xtask test vxlan::sluice_all::v6`. Where kube-proxy plays too, it is the reference.

mod agent;
mod cli;
mod datapath;
mod instruments;
mod lifecycle;
mod neighbours;
mod services;
mod support;

fn main() -> std::process::ExitCode {
    let topics = [
        instruments::scenarios(),
        services::scenarios(),
        datapath::scenarios(),
        agent::scenarios(),
        cli::scenarios(),
        lifecycle::scenarios(),
        neighbours::scenarios(),
    ];
    lab::run(&topics.concat())
}
