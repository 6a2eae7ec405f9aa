//! The commands that read the pinned maps. None of them needs the agent, or changes anything.

mod backends;
mod flows;
mod output;
mod services;
mod status;

use std::{collections::BTreeMap, io::Write, net::IpAddr};

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use proxy_common::{
    net::{Protocol, Socket},
    service::{ServiceId, ServiceName},
};

use self::output::Output;
use crate::kernel::maps::Maps;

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
        /// Also the flows that go straight to a backend, which are tracked to keep tuples apart
        #[arg(long)]
        all: bool,
    },
}

#[derive(Args)]
pub struct Listing {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct Filter {
    /// Only this Service
    #[arg(long, short, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// Only Services in this namespace
    #[arg(long, short)]
    namespace: Option<String>,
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

impl Command {
    pub fn run(&self, out: &mut dyn Write) -> Result<()> {
        let maps = Maps::open()?;
        match self {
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
        }
    }
}

type Names = BTreeMap<ServiceId, ServiceName>;

fn full_name(port: &ServiceName) -> String {
    format!("{}/{}", port.namespace.as_str(), port.name.as_str())
}

impl Filter {
    /// For a row of `port`, if that is known, which shows `sockets`.
    fn admits(&self, port: Option<&ServiceName>, sockets: &[Socket]) -> bool {
        let is_service = |wanted: &String| {
            port.is_some_and(|port| *wanted == port.name.as_str() || *wanted == full_name(port))
        };
        let is_namespace =
            |wanted: &String| port.is_some_and(|port| *wanted == port.namespace.as_str());
        let protocol = self.protocol.map(|flag| match flag {
            ProtocolFlag::Tcp => Protocol::TCP,
            ProtocolFlag::Udp => Protocol::UDP,
            ProtocolFlag::Sctp => Protocol::SCTP,
        });
        self.service.as_ref().is_none_or(is_service)
            && self.namespace.as_ref().is_none_or(is_namespace)
            && sockets.iter().any(|socket| {
                self.address.is_none_or(|ip| socket.address == ip.into())
                    && protocol.is_none_or(|protocol| socket.protocol == protocol)
            })
    }
}
