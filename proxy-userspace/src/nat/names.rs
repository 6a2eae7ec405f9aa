//! The names of the table's sets and fixed chains, and the forms of the sets' keys.

use std::net::IpAddr;

use proxy_common::net::{Address, Family, L4Addr, Protocol, Tuple};

use crate::linux::nftables::{Datatype, Field};

pub const TABLE: &str = "sluice";
/// Refused and dropped packets go to these groups of `nfnetlink_log`. A group can have only one
/// listener, so `sluice trace`, `sluice top` and the metrics each have their own.
pub const TRACE_LOG_GROUP: u16 = 20942;
pub const TOP_LOG_GROUP: u16 = 20943;
pub const METRICS_LOG_GROUP: u16 = 20944;

pub const SERVICES: &str = "services";

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

/// Each family has its own set of each of these kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Addresses {
    Local,
    WithNodePorts,
    ClusterIps,
    /// Each endpoint's address twice over, since no rule can compare two fields.
    Hairpins,
    /// This node's endpoints of the Services that have direct server return.
    DirectBackends,
}

impl Addresses {
    pub const ALL: [Self; 5] = [
        Self::Local,
        Self::WithNodePorts,
        Self::ClusterIps,
        Self::Hairpins,
        Self::DirectBackends,
    ];

    pub fn set(self, family: Family) -> &'static str {
        let [v4, v6] = match self {
            Self::Local => ["local-addresses4", "local-addresses6"],
            Self::WithNodePorts => ["node-port-addresses4", "node-port-addresses6"],
            Self::ClusterIps => ["cluster-ips4", "cluster-ips6"],
            Self::Hairpins => ["hairpins4", "hairpins6"],
            Self::DirectBackends => ["direct-backends4", "direct-backends6"],
        };
        if family == Family::V4 { v4 } else { v6 }
    }

    /// How often a key has the address.
    pub fn repeats(self) -> usize {
        if self == Self::Hairpins { 2 } else { 1 }
    }
}

/// The frontends that one group of sets holds. A NodePort's key has no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    pub family: Family,
    pub is_node_port: bool,
}

impl Scope {
    pub fn all() -> impl Iterator<Item = Self> {
        FAMILIES.into_iter().flat_map(|family| {
            [false, true].map(|is_node_port| Self {
                family,
                is_node_port,
            })
        })
    }

    /// The one whose keys have an address.
    pub fn of_sockets(family: Family) -> Self {
        Self {
            family,
            is_node_port: false,
        }
    }

    pub fn of(frontend: &L4Addr) -> Self {
        let ip = frontend.address.ip();
        Self {
            family: Family::of(ip),
            is_node_port: ip.is_unspecified(),
        }
    }

    /// The name of one of its sets or chains.
    pub fn name(self, stem: &str) -> String {
        let kind = if self.is_node_port { "node-port-" } else { "" };
        format!("{kind}{stem}{}", self.family as u8)
    }

    /// From a frontend to its chain.
    pub fn frontends(self) -> String {
        self.name("frontends")
    }

    /// The frontends that have endpoints.
    pub fn served(self) -> String {
        self.name("served")
    }

    /// From a frontend and a hint to a backend. `nft` lets no map take both kinds of key.
    pub fn hinted(self) -> String {
        self.name("hinted")
    }

    /// From a frontend and a slot's number to a backend.
    pub fn backends(self) -> String {
        self.name("backends")
    }

    /// The frontends with direct server return.
    pub fn direct(self) -> String {
        self.name("direct")
    }

    pub fn types(self) -> Vec<Datatype> {
        let all = [
            Datatype::address(self.family),
            Datatype::Protocol,
            Datatype::Port,
        ];
        all[usize::from(self.is_node_port)..].to_vec()
    }

    pub fn fields(self) -> Vec<Field> {
        let all = [Field::Destination, Field::Protocol, Field::DestinationPort];
        all[usize::from(self.is_node_port)..].to_vec()
    }

    pub fn key(self, frontend: &L4Addr) -> Vec<u8> {
        let mut key = if self.is_node_port {
            Vec::new()
        } else {
            octets(&frontend.address).to_vec()
        };
        key.extend([frontend.protocol.number, 0, 0, 0]);
        key.extend(port(frontend.port));
        key
    }
}

/// Reads a key that has an address, and then a protocol and a port in four bytes each.
pub fn socket_of(key: &[u8]) -> Option<L4Addr> {
    let (address, &[number, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    Some(L4Addr::new(address_of(address)?, port, Protocol { number }))
}

/// Reads a key that has a source's address and port, and then a [socket](socket_of).
pub fn tuple_of(key: &[u8]) -> Option<Tuple> {
    let (address, rest) = key.split_at_checked(key.len().checked_sub(12)? / 2)?;
    let (&[high, low, _, _], destination) = rest.split_first_chunk()?;
    let (to, port) = (socket_of(destination)?, u16::from_be_bytes([high, low]));
    let from = L4Addr::new(address_of(address)?, port, to.protocol);
    Some(Tuple::new(from, to))
}

fn address_of(octets: &[u8]) -> Option<Address> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from));
    Some(ip.ok()?.into())
}

pub fn octets(address: &Address) -> &[u8] {
    &address.octets[if address.is_v4() { 12 } else { 0 }..]
}

/// As it lies in a register.
pub fn port(number: u16) -> [u8; 4] {
    (u32::from(number) << 16).to_be_bytes()
}
