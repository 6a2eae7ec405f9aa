//! The commands that read the pinned maps and netfilter. None of them needs the agent, or changes
//! any flow.

mod backends;
mod explain;
mod flows;
mod listener;
pub mod output;
mod services;
mod status;
mod top;
mod trace;
mod tracked;

use std::{collections::BTreeMap, io::Write, net::IpAddr};

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use proxy_common::{
    net::{L4Addr, Protocol},
    service::{ServiceId, ServiceName},
};

use self::output::Output;
use crate::bpf::maps::Maps;

#[derive(Subcommand)]
pub enum Command {
    /// Show the devices, the maps' use and the counters
    #[command(after_help = "Example:\n  sluice status -o json")]
    Status(Output),
    /// List the addresses and ports that Services answer on
    #[command(after_help = "Example:\n  sluice services --namespace kube-system")]
    Services(Listing),
    /// List the Services' endpoints, and which of them get new flows
    #[command(after_help = "Example:\n  sluice backends --service default/web")]
    Backends(Listing),
    /// List the flows that are being translated
    #[command(after_help = "Example:\n  sluice flows --service kube-dns --protocol udp")]
    Flows {
        #[command(flatten)]
        listing: Listing,
        /// Also the flows that go straight to a backend, and those with DNAT that is no Service's
        #[arg(long)]
        all: bool,
    },
    /// Say what would become of a new flow, and why. Exits with 1 unless it would be served
    #[command(after_help = "Example:\n  sluice explain default/web --from 10.244.1.7")]
    Explain(explain::Question),
    /// Show live flows, packets and drops by Service, again and again
    #[command(after_help = "Example:\n  sluice top --namespace default --interval 5")]
    Top(top::Options),
    /// Print flows as they open and close, and packets as they are dropped
    #[command(after_help = "Example:\n  sluice trace --service default/web --drops")]
    Trace(trace::Options),
}

#[derive(Args)]
pub struct Listing {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct ServiceFilter {
    /// Only this Service
    #[arg(long, short, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// Only Services in this namespace
    #[arg(long, short)]
    namespace: Option<String>,
}

#[derive(Args)]
struct Filter {
    #[command(flatten)]
    services: ServiceFilter,
    /// Only rows that have this address
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Only this protocol
    #[arg(long, value_enum, ignore_case = true)]
    protocol: Option<ProtocolFlag>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ProtocolFlag {
    Tcp,
    Udp,
    Sctp,
}

impl From<ProtocolFlag> for Protocol {
    fn from(flag: ProtocolFlag) -> Self {
        match flag {
            ProtocolFlag::Tcp => Self::TCP,
            ProtocolFlag::Udp => Self::UDP,
            ProtocolFlag::Sctp => Self::SCTP,
        }
    }
}

impl Command {
    /// Returns false if the command asks a question, and the answer is no.
    pub fn run(&self, out: &mut dyn Write) -> Result<bool> {
        let maps = Maps::open()?;
        let printed = match self {
            Self::Explain(question) => return explain::print(&maps, question, out),
            Self::Status(output) => status::print(&maps, *output, out),
            Self::Services(Listing { filter, output }) => {
                output.list(&services::rows(&maps, filter)?, out)
            }
            Self::Backends(Listing { filter, output }) => {
                output.list(&backends::rows(&maps, filter)?, out)
            }
            Self::Flows { listing, all } => listing
                .output
                .list(&flows::rows(&maps, &listing.filter, *all)?, out),
            Self::Top(options) => top::print(&maps, options, out),
            Self::Trace(options) => trace::print(maps, options, out),
        };
        printed.map(|()| true)
    }
}

type Names = BTreeMap<ServiceId, ServiceName>;

fn full_name(port: &ServiceName) -> String {
    format!("{}/{}", port.namespace.as_str(), port.name.as_str())
}

impl ServiceFilter {
    /// For a row of `port`, if that is known.
    fn admits(&self, port: Option<&ServiceName>) -> bool {
        let is_service = |wanted: &String| {
            port.is_some_and(|port| *wanted == port.name.as_str() || *wanted == full_name(port))
        };
        let is_namespace =
            |wanted: &String| port.is_some_and(|port| *wanted == port.namespace.as_str());
        self.service.as_ref().is_none_or(is_service)
            && self.namespace.as_ref().is_none_or(is_namespace)
    }
}

impl Filter {
    /// For a row of `port`, if that is known, which shows `sockets`.
    fn admits(&self, port: Option<&ServiceName>, sockets: &[L4Addr]) -> bool {
        self.services.admits(port)
            && sockets.iter().any(|socket| {
                self.address.is_none_or(|ip| socket.address == ip.into())
                    && self.protocol.is_none_or(|it| socket.protocol == it.into())
            })
    }
}
