//! The control plane beside kube-proxy's, with a real API server. The contenders take turns, each
//! alone on the machine and each from a node that has nothing of an earlier turn.

mod contender;
mod probe;
mod report;
mod turn;
mod usage;

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Parser, ValueEnum as _, value_parser};
use lab::{Cluster, Family, Network, Proxy, Source};

use self::{contender::Contender, turn::Stage};

/// Measures Sluice's control plane beside kube-proxy's.
#[derive(Parser)]
struct Options {
    /// Run only these contenders. Unless it is named here, nftables mode runs with at most 2,000
    /// Services: it takes minutes to start with 10,000
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// The numbers of Services to measure at
    #[arg(long, value_delimiter = ',', default_value = "1000,10000")]
    services: Vec<u16>,
    /// The endpoints of each Service
    #[arg(long, default_value_t = 5)]
    endpoints: u16,
    /// How often each contender is started
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// Also measure the CPU time that each takes in this many idle seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 0, value_parser = value_parser!(u64).range(..=600))]
    idle: u64,
}

impl Options {
    fn contenders(&self, services: u16) -> impl Iterator<Item = Contender> {
        let all = Contender::value_variants().iter().copied();
        all.filter(move |contender| match self.only[..] {
            [] => *contender != Contender::Nftables || services <= 2000,
            _ => self.only.contains(contender),
        })
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    lab::exit_code(lab::confine().and_then(|()| measure(&options)))
}

fn measure(options: &Options) -> Result<()> {
    let cluster = Cluster::new(Network::Routed, &[Proxy::None], Source::ApiServer)?;
    let stage = Stage::new(&cluster, Duration::from_secs(options.idle))?;
    for &services in &options.services {
        let _filler = (cluster.api_server()?).fill(Family::V4, services, options.endpoints)?;
        println!(
            "### {services} Services of {} endpoints: medians of {} starts, with the range\n",
            options.endpoints, options.rounds
        );
        let mut results = BTreeMap::<_, Vec<_>>::new();
        for _ in 0..options.rounds {
            for contender in options.contenders(services) {
                results
                    .entry(contender)
                    .or_default()
                    .push(stage.take_turn(contender)?);
            }
        }
        println!("{}\n", report::figures(&results));
        if let Some(targets) = report::targets(&results, services, options.endpoints) {
            println!("{targets}\n");
        }
    }
    if options.contenders(0).any(|it| it == Contender::Sluice) {
        let took = stage.change_one_of_5000()?;
        println!("Sluice syncs one changed endpoint in a Service of 5,000 in {took:.1?}.");
    }
    Ok(())
}
