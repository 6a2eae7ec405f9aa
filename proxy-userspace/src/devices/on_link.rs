//! Lets the host dial frontends that lie in one of its own subnets, as a MetalLB L2 address does.
//!
//! The host would first ask for the address's neighbour, and its packet would reach no egress hook
//! until one answered. Nobody does if this node is the speaker. So each such frontend gets a
//! routing rule that sends the host's packets for that one port to the loopback device, where they
//! are translated. No other port of the address, and no forwarded packet, is affected.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context as _, Result, ensure};
use futures::TryStreamExt as _;
use ipnet::IpNet;
use proxy_common::{
    net::{Protocol, Socket},
    node::LOOPBACK,
};
use rtnetlink::{
    Handle, IpVersion, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        route::{RouteAttribute, RouteMessage, RouteMetric, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};

use super::links::Network;

const TABLE: u32 = 0x51ce;
/// Just before the main table's.
const PRIORITY: u32 = 32_700;
/// The kernel walks the rules for every packet that it routes.
const MOST_RULES: usize = 512;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct OnLink {
    frontends: BTreeSet<Socket>,
    /// The source that the host dials from, for IPv4 and for IPv6.
    sources: [Option<IpAddr>; 2],
    mtu: Option<u32>,
}

impl OnLink {
    pub fn among(frontends: &[Socket], network: &Network) -> Self {
        let local = network.local_addresses();
        let subnets: Vec<_> = network
            .own_links()
            .flat_map(|link| link.addresses.iter().map(move |address| (link, address)))
            .filter(|(_, address)| address.is_source)
            .filter_map(|(link, address)| {
                Some((IpNet::new(address.ip, address.prefix).ok()?, link.mtu))
            })
            .collect();
        let mut on_link = Self::default();
        for frontend in frontends {
            let ip = frontend.address.ip();
            if !local.contains(&ip)
                && let Some(&(subnet, mtu)) =
                    subnets.iter().find(|(subnet, _)| subnet.contains(&ip))
            {
                on_link.frontends.insert(*frontend);
                on_link.sources[usize::from(ip.is_ipv6())].get_or_insert(subnet.addr());
                on_link.mtu = Some(on_link.mtu.unwrap_or(mtu).min(mtu));
            }
        }
        on_link
    }

    /// Makes the kernel's rules and routes match. Those of Sluice are known by their table.
    pub async fn install(&self, netlink: &Handle) -> Result<()> {
        let mut missing: BTreeSet<_> = self.frontends.iter().copied().take(MOST_RULES).collect();
        for (version, source) in [IpVersion::V4, IpVersion::V6].into_iter().zip(self.sources) {
            // A kernel without IPv6, or without routing rules, has none to list.
            let rules = netlink
                .rule()
                .get(version.clone())
                .execute()
                .try_collect::<Vec<_>>();
            for rule in rules.await.unwrap_or_default() {
                let is_ours = rule.attributes.contains(&RuleAttribute::Table(TABLE));
                if is_ours && !frontend_of(&rule).is_some_and(|frontend| missing.remove(&frontend))
                {
                    netlink
                        .rule()
                        .del(rule)
                        .execute()
                        .await
                        .context("removing a routing rule")?;
                }
            }
            let mut route = route_to_loopback(&version);
            if let Some(source) = source {
                route
                    .attributes
                    .push(RouteAttribute::PrefSource(source.into()));
                route.attributes.push(RouteAttribute::Metrics(
                    self.mtu.map(RouteMetric::Mtu).into_iter().collect(),
                ));
                netlink
                    .route()
                    .add(route)
                    .replace()
                    .execute()
                    .await
                    .context("adding a route")?;
            } else {
                // Most often there is none.
                let _ = netlink.route().del(route).execute().await;
            }
        }
        for frontend in missing {
            let mut request = netlink.rule().add();
            *request.message_mut() = rule_for(frontend);
            request
                .execute()
                .await
                .with_context(|| format!("adding a routing rule for {frontend}"))?;
        }
        let wanted = self.frontends.len();
        ensure!(
            wanted <= MOST_RULES,
            "{wanted} frontends are on-link, and only {MOST_RULES} get a rule"
        );
        Ok(())
    }
}

fn route_to_loopback(version: &IpVersion) -> RouteMessage {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .table_id(TABLE)
        .output_interface(LOOPBACK);
    let mut route = route.kind(RouteType::Local).scope(RouteScope::Host).build();
    route.header.address_family = match version {
        IpVersion::V4 => AddressFamily::Inet,
        IpVersion::V6 => AddressFamily::Inet6,
    };
    route
}

fn rule_for(frontend: Socket) -> RuleMessage {
    let (ip, port) = (frontend.address.ip(), frontend.port);
    let mut rule = RuleMessage::default();
    rule.header.family = if ip.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    rule.header.dst_len = IpNet::from(ip).prefix_len();
    rule.header.action = RuleAction::ToTable;
    rule.attributes = vec![
        RuleAttribute::Priority(PRIORITY),
        RuleAttribute::Iifname("lo".to_owned()),
        RuleAttribute::Destination(ip),
        RuleAttribute::IpProtocol(frontend.protocol.number.into()),
        RuleAttribute::DestinationPortRange(RulePortRange {
            start: port,
            end: port,
        }),
        RuleAttribute::Table(TABLE),
    ];
    rule
}

fn frontend_of(rule: &RuleMessage) -> Option<Socket> {
    let (mut ip, mut port, mut number) = (None, None, None);
    for attribute in &rule.attributes {
        match attribute {
            RuleAttribute::Destination(destination) => ip = Some(*destination),
            RuleAttribute::DestinationPortRange(range) => port = Some(range.start),
            RuleAttribute::IpProtocol(protocol) => number = Some(u8::from(*protocol)),
            _ => {}
        }
    }
    Some(Socket::new(ip?.into(), port?, Protocol { number: number? }))
}
