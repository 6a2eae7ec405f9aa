//! The address plan. Everything in the lab has both an IPv4 and an IPv6 address.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// The LAN that joins the nodes and the router.
pub const NODES: Subnet = Subnet::new([172, 18, 0], 24, [0xfd00, 0x172, 0x18, 0], 64);
/// The cluster CIDR, of which each node has a [`pod_subnet`].
pub const PODS: Subnet = Subnet::new([10, 244, 0], 16, [0xfd00, 0x10, 0x244, 0], 48);
pub const CLUSTER_IPS: Subnet = Subnet::new([10, 96, 0], 16, [0xfd00, 0x10, 0x96, 0], 112);
pub const LOAD_BALANCER_IPS: Subnet = Subnet::new([198, 18, 0], 16, [0x2001, 0xdb8, 0x1b, 0], 64);
pub const EXTERNAL_IPS: Subnet = Subnet::new([198, 19, 0], 16, [0x2001, 0xdb8, 0xe, 0], 64);
pub const OUTSIDE_CLIENTS: Subnet = Subnet::new([203, 0, 113], 24, [0x2001, 0xdb8, 0xc, 0], 64);
pub const OUTSIDE_SERVERS: Subnet = Subnet::new([198, 51, 100], 24, [0x2001, 0xdb8, 0x5, 0], 64);
pub const API_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// The host number of every subnet's gateway.
pub const GATEWAY: u16 = 1;

const MAX_NODES: u8 = 64;

/// The addresses of the node with this index.
pub fn of_node(index: u8) -> Addresses {
    NODES.host(10 + u16::from(index))
}

pub fn node_name(index: u8) -> String {
    format!("node-{index}")
}

/// The name of the node that has these addresses, or whose pod has them.
pub fn node_hosting(addresses: Addresses) -> Option<String> {
    let hosts =
        |&node: &u8| of_node(node) == addresses || pod_subnet(node).v4.contains(&addresses.v4);
    (0..MAX_NODES).find(hosts).map(node_name)
}

/// The pod CIDR of the node with this index.
pub fn pod_subnet(index: u8) -> Subnet {
    let n = index + 1;
    Subnet::new([10, 244, n], 24, [0xfd00, 0x10, 0x244, n.into()], 64)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    /// The name in Kubernetes objects.
    pub fn api_name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn iptables(self) -> &'static str {
        self.pick("iptables", "ip6tables")
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.pick("v4", "v6"))
    }
}

/// One address of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    pub fn get(self, family: Family) -> IpAddr {
        family.pick(self.v4.into(), self.v6.into())
    }

    /// A MAC address that goes with these, so that a reused address meets no stale neighbour.
    pub fn mac(self) -> [u8; 6] {
        let [a, b, c, d] = self.v4.octets();
        [0x02, 0, a, b, c, d]
    }

    /// [`Self::mac`] as `ip` takes it.
    pub fn mac_text(self) -> String {
        self.mac().map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// One prefix of each family.
#[derive(Clone, Copy, Debug)]
pub struct Subnet {
    v4: Ipv4Net,
    v6: Ipv6Net,
}

impl Subnet {
    const fn new(v4: [u8; 3], v4_len: u8, v6: [u16; 4], v6_len: u8) -> Self {
        let v6 = Ipv6Addr::new(v6[0], v6[1], v6[2], v6[3], 0, 0, 0, 0);
        Self {
            v4: Ipv4Net::new_assert(Ipv4Addr::new(v4[0], v4[1], v4[2], 0), v4_len),
            v6: Ipv6Net::new_assert(v6, v6_len),
        }
    }

    pub fn get(self, family: Family) -> IpNet {
        family.pick(self.v4.into(), self.v6.into())
    }

    pub fn host(self, number: u16) -> Addresses {
        Addresses {
            v4: Ipv4Addr::from_bits(self.v4.addr().to_bits() + u32::from(number)),
            v6: Ipv6Addr::from_bits(self.v6.addr().to_bits() + u128::from(number)),
        }
    }

    /// Lines for `ip -batch` that put `host` on `device`, with this subnet on-link.
    pub fn assign(self, host: Addresses, device: &str) -> String {
        format!(
            "address add {}/{} dev {device}\naddress add {}/{} dev {device} nodad",
            host.v4,
            self.v4.prefix_len(),
            host.v6,
            self.v6.prefix_len(),
        )
    }

    /// Lines for `ip -batch` that route this subnet through `next_hop`.
    pub fn route_via(self, next_hop: Addresses) -> String {
        let Addresses { v4, v6 } = next_hop;
        format!(
            "route add {} via {v4}\nroute add {} via {v6}",
            self.v4, self.v6
        )
    }

    /// Lines for `ip -batch` that make this subnet's gateway the default route.
    pub fn default_route(self) -> String {
        Self::new([0; 3], 0, [0; 4], 0).route_via(self.host(GATEWAY))
    }
}

/// Both prefixes with a comma between, as Kubernetes takes them.
impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.v4, self.v6)
    }
}
