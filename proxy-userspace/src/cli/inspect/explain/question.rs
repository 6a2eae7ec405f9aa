//! Turns the arguments of `explain` into the first packets of flows.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use nix::net::if_::if_nametoindex;
use proxy_common::{
    net::{Address, L4Addr, Protocol, Tuple},
    node::{AddressRole, LOOPBACK},
    observe::Explanation,
    service::{Frontend, FrontendKind},
};

use crate::{
    bpf::maps::Maps,
    cli::inspect::{Names, ProtocolFlag, ServiceFilter, output::Output},
    linux::route,
};

#[derive(Args)]
pub struct Question {
    /// A Service, for each of its frontends, or the address that the client connects to
    #[arg(
        value_name = "[NAMESPACE/]NAME[:PORT] | ADDRESS:PORT",
        required_unless_present = "service"
    )]
    target: Option<Target>,
    /// The same, as the other commands take a Service
    #[arg(
        long,
        short,
        value_name = "[NAMESPACE/]NAME[:PORT]",
        conflicts_with = "target"
    )]
    service: Option<Target>,
    /// The Service's namespace [default: any]
    #[arg(long, short)]
    namespace: Option<String>,
    /// The client. Its port matters only to Maglev [default: this host]
    #[arg(long, value_name = "IP[:PORT]", value_parser = client)]
    from: Option<SocketAddr>,
    /// The device that its packets come in by [default: the one that leads to it]
    #[arg(long, requires = "from")]
    device: Option<String>,
    /// Only this protocol
    #[arg(long, value_enum, ignore_case = true)]
    protocol: Option<ProtocolFlag>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Target {
    Service { name: String, port: Option<String> },
    Address(SocketAddr),
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self::Address(canonical(address)));
        }
        // No Service has a dot or a bracket in its name, or two ports.
        ensure!(
            !text.contains(['.', '[']) && text.matches(':').count() < 2,
            "give a Service as web or default/web:80, or an address as 10.96.0.10:53 or [fd00::a]:53"
        );
        let (name, port) = text.split_once(':').unzip();
        Ok(Self::Service {
            name: name.unwrap_or(text).to_owned(),
            port: port.map(str::to_owned),
        })
    }
}

fn client(text: &str) -> Result<SocketAddr> {
    let alone = text.parse().map(|ip| SocketAddr::new(ip, 0));
    let socket = alone.or_else(|_| text.parse()).map(canonical);
    socket.context("give an IP address, with or without a port")
}

fn canonical(socket: SocketAddr) -> SocketAddr {
    SocketAddr::new(socket.ip().to_canonical(), socket.port())
}

type Addresses = BTreeMap<Address, AddressRole>;

impl Question {
    pub fn flows(&self, maps: &Maps) -> Result<Vec<Explanation>> {
        let addresses: Addresses = maps.addresses.entries()?;
        let mut destinations =
            match (self.target.as_ref().or(self.service.as_ref())).context("name a Service")? {
                Target::Address(address) => self.at_address(maps, *address)?,
                Target::Service { name, port } => {
                    let wanted = ServiceFilter {
                        service: Some(name.clone()),
                        namespace: self.namespace.clone(),
                    };
                    of_service(maps, &addresses, &wanted, port.as_deref())?
                }
            };
        let protocol = self.protocol.map(Protocol::from);
        destinations.retain(|to| protocol.is_none_or(|protocol| to.protocol == protocol));
        ensure!(!destinations.is_empty(), "it has no port of that protocol");
        if let Some(from) = self.from {
            destinations.retain(|to| to.address.is_v4() == from.is_ipv4());
            let from = from.ip();
            ensure!(
                !destinations.is_empty(),
                "it is not of the IP family of {from}"
            );
        }
        let flow = |to: L4Addr| {
            let (from, device) = self.client_of(&addresses, to.address.ip())?;
            let from = L4Addr::new(from.ip().into(), from.port(), to.protocol);
            Ok(Explanation {
                key: Tuple::new(from, to),
                device,
                ..Explanation::default()
            })
        };
        destinations.into_iter().map(flow).collect()
    }

    /// In each protocol that has the port, or else in one.
    fn at_address(&self, maps: &Maps, address: SocketAddr) -> Result<Vec<L4Addr>> {
        let socket = |protocol| L4Addr::new(address.ip().into(), address.port(), protocol);
        if let Some(protocol) = self.protocol {
            return Ok(vec![socket(protocol.into())]);
        }
        let mut known = Vec::new();
        for to in [Protocol::TCP, Protocol::UDP, Protocol::SCTP].map(socket) {
            known.extend(maps.frontend(&to)?.map(|_| to));
        }
        known.extend(known.is_empty().then_some(socket(Protocol::TCP)));
        Ok(known)
    }

    fn client_of(&self, addresses: &Addresses, to: IpAddr) -> Result<(SocketAddr, u32)> {
        let Some(from) = self.from else {
            let source = route::to(to)?.and_then(|route| route.source);
            let source = source.or_else(|| own_address(addresses, AddressRole::LOCAL, &to.into()));
            let source = source.with_context(|| format!("this host could not connect to {to}"))?;
            return Ok((SocketAddr::new(source, 0), LOOPBACK));
        };
        let ip = from.ip();
        let device = match &self.device {
            Some(name) => if_nametoindex(name.as_str())
                .with_context(|| format!("--device {}", name.escape_debug()))?,
            None if (addresses.get(&ip.into()))
                .is_some_and(|it| it.contains(AddressRole::LOCAL)) =>
            {
                LOOPBACK
            }
            None => match route::to(ip)? {
                Some(route) => route.device,
                None => bail!("this node has no route to {ip}: name its device with --device"),
            },
        };
        Ok((from, device))
    }
}

fn of_service(
    maps: &Maps,
    addresses: &Addresses,
    wanted: &ServiceFilter,
    port: Option<&str>,
) -> Result<Vec<L4Addr>> {
    let mut names: Names = maps.service_names.entries()?;
    names.retain(|_, known| wanted.admits(Some(known)));
    let mut frontends: Vec<(L4Addr, Frontend)> = maps.frontends.entries()?;
    frontends.retain(|(_, frontend)| names.contains_key(&frontend.service));
    // A port goes by its name, its number or its NodePort.
    if let Some(port) = port {
        let is_it = |(socket, frontend): &&(L4Addr, Frontend)| {
            let name = names.get(&frontend.service).map(|it| it.port_name.as_str());
            name == Some(port) || port.parse() == Ok(socket.port)
        };
        let found = frontends.iter().filter(is_it);
        let ports: BTreeSet<_> = found.map(|(_, frontend)| frontend.service).collect();
        frontends.retain(|(_, frontend)| ports.contains(&frontend.service));
    }
    frontends.sort_by_key(|(socket, frontend)| (frontend.kind, *socket));
    let destinations = frontends.into_iter().filter_map(|(mut socket, frontend)| {
        if frontend.kind == FrontendKind::NODE_PORT {
            let ip = own_address(addresses, AddressRole::NODE_PORTS, &socket.address)?;
            socket.address = ip.into();
        }
        Some(socket)
    });
    let destinations: Vec<_> = destinations.collect();
    ensure!(
        !destinations.is_empty(),
        "this node serves no {}{}{}: `sluice services` lists what it does. Headless and ExternalName \
         Services need no proxy",
        wanted.service.as_deref().unwrap_or_default().escape_debug(),
        (wanted.namespace.as_ref()).map_or_else(String::new, |it| format!(" in namespace {it:?}")),
        port.map_or_else(String::new, |port| format!(" with a port {port:?}")),
    );
    Ok(destinations)
}

/// One of the node's with this role, in the family of `peer`.
fn own_address(addresses: &Addresses, role: AddressRole, peer: &Address) -> Option<IpAddr> {
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let fitting = addresses
        .iter()
        .filter(|(address, has)| has.contains(role) && address.is_v4() == peer.is_v4());
    let ips = fitting.map(|(address, _)| address.ip());
    ips.min_by_key(|ip| (ip.is_loopback(), is_link_local(ip)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn addresses_and_services_are_told_apart(
            ip: IpAddr, number: u16, name in "([a-z]{1,9}/)?[a-z]{1,9}", port: Option<u16>,
        ) {
            let socket = SocketAddr::new(ip.to_canonical(), number);
            let parse = |text: String| text.parse::<Target>().ok();
            prop_assert_eq!(parse(socket.to_string()), Some(Target::Address(socket)));
            prop_assert_eq!(parse(ip.to_string()), None);
            prop_assert_eq!(client(&ip.to_string()).unwrap().ip(), socket.ip());
            prop_assert_eq!(client(&socket.to_string()).unwrap(), socket);

            let port = port.map(|port| format!("p{port}"));
            let text = port.as_ref().map_or(name.clone(), |port| format!("{name}:{port}"));
            prop_assert_eq!(parse(text), Some(Target::Service { name, port }));
        }
    }
}
