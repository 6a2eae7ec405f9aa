//! What a user of a Service can observe, on every network and with every proxy.
//!
//! Tests are named `NETWORK::PROXY::FAMILY::SCENARIO`, and any part of a name selects them:
//! `cargo xtask test vxlan::sluice_all::v6`. Where kube-proxy plays too, it is the reference.

mod affinity;
mod agent;
mod algorithms;
mod balancing;
mod bytecode;
mod claims;
mod cli;
mod configuration;
mod control;
mod direct_return;
mod echo;
mod endings;
mod firewall;
mod flows;
mod go_betweens;
mod hairpin;
mod health;
mod host;
mod inbound;
mod inspection;
mod instruments;
mod links;
mod manifests;
mod metrics;
mod operator;
mod overload;
mod packets;
mod reachability;
mod refusal;
mod restarts;
mod shortcut;
mod survey;
mod sweeping;
mod takeover;
mod unmatched;

fn main() -> std::process::ExitCode {
    let topics = [
        instruments::scenarios(),
        reachability::scenarios(),
        balancing::scenarios(),
        refusal::scenarios(),
        affinity::scenarios(),
        endings::scenarios(),
        inbound::scenarios(),
        unmatched::scenarios(),
        claims::scenarios(),
        go_betweens::scenarios(),
        hairpin::scenarios(),
        host::scenarios(),
        bytecode::scenarios(),
        inspection::scenarios(),
        packets::scenarios(),
        firewall::scenarios(),
        shortcut::scenarios(),
        algorithms::scenarios(),
        flows::scenarios(),
        links::scenarios(),
        agent::scenarios(),
        configuration::scenarios(),
        health::scenarios(),
        metrics::scenarios(),
        manifests::scenarios(),
        control::scenarios(),
        overload::scenarios(),
        restarts::scenarios(),
        cli::scenarios(),
        takeover::scenarios(),
        sweeping::scenarios(),
        direct_return::scenarios(),
    ];
    lab::run(&topics.concat())
}
