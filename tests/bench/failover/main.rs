//! What clients see when a node is cut off, under Sluice's failover and under kube-proxy.

mod cost;

use std::{process::ExitCode, thread, time::Duration};

use anyhow::Result;
use clap::Parser;
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use lab::{Cluster, Family, Network, Protocol, Proxy, Request, Service, Source, Stream};

const PER_SECOND: u32 = 50;
/// The requests go on for so many seconds after the endpoint has gone.
const AFTERWARDS: u32 = 4;

/// Measures failover.
#[derive(Parser)]
struct Options {
    /// Seconds until the cut-off node's endpoint is removed, as Kubernetes would
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u32).range(1..=600))]
    grace: u32,
    /// Rounds for what failover costs a healthy Service
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..=5000))]
    rounds: u32,
    /// Measure only that cost
    #[arg(long)]
    only_cost: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    lab::exit_code(lab::confine().and_then(|()| measure(&options)))
}

fn measure(options: &Options) -> Result<()> {
    if !options.only_cost {
        println!("{}\n", outages(options.grace)?);
    }
    println!("{}", cost::measure(options.rounds)?);
    Ok(())
}

fn outages(grace: u32) -> Result<Table> {
    let mut table = Table::new();
    let headings = [
        "Proxy",
        "Protocol",
        "Failed",
        "From the third second on",
        "Last failure",
    ];
    table.load_style(ASCII_MARKDOWN).set_header(headings);
    for (name, proxy) in [
        ("Sluice with failover", Proxy::SLUICE),
        ("kube-proxy, iptables", Proxy::IPTABLES),
        ("kube-proxy, nftables", Proxy::NFTABLES),
    ] {
        for (protocol, requests) in Protocol::BOTH.iter().zip(outage(proxy, grace)?) {
            let failures = requests
                .iter()
                .filter(|(_, by)| by.is_none())
                .map(|it| it.0);
            table.add_row([
                name.to_owned(),
                protocol.to_string(),
                format!("{} of {}", failures.clone().count(), requests.len()),
                failures
                    .clone()
                    .filter(|it| it.as_secs() >= 2)
                    .count()
                    .to_string(),
                format!("{:.1} s", failures.max().unwrap_or_default().as_secs_f64()),
            ]);
        }
    }
    Ok(table)
}

/// A pod's requests in each protocol, from the moment at which one of two backends is lost.
fn outage(proxy: Proxy, grace: u32) -> Result<Vec<Vec<Request>>> {
    let cluster = Cluster::new(Network::Routed, &[proxy; 2], Source::ApiServer)?;
    let client = cluster.add_pod("client", 0)?;
    let (near, far) = (cluster.add_pod("near", 0)?, cluster.add_pod("far", 1)?);
    let web = Service::new("web", Family::V4).annotated("sluice/failover", "true");
    cluster.apply(&web.clone().backends(&[&near, &far]))?;
    cluster.settle_in(Family::V4)?;
    let stream = |protocol, seconds| {
        client.stream(Stream {
            protocol,
            to: web.cluster_ip(),
            requests: seconds * PER_SECOND,
            interval: Duration::from_secs(1) / PER_SECOND,
            // A request that needs a second SYN has failed.
            patience: Duration::from_millis(900),
        })
    };
    for protocol in Protocol::BOTH {
        stream(protocol, 1)?;
    }
    cluster.router.cut_off(cluster.node(1))?;
    thread::scope(|scope| {
        let streams = Protocol::BOTH.map(|it| scope.spawn(move || stream(it, grace + AFTERWARDS)));
        thread::sleep(Duration::from_secs(grace.into()));
        cluster.apply(&web.clone().backends(&[&near]))?;
        streams
            .into_iter()
            .map(|it| it.join().expect("a stream never panics"))
            .collect()
    })
}
