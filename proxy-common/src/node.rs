//! What the programs know of the node: its settings, devices and addresses.

use bytemuck::{Pod, Zeroable};

use crate::{
    net::Address,
    observe::Lease,
    service::Text,
    time::{Instant, Timeouts},
};

/// The loopback device's index, in every network namespace.
pub const LOOPBACK: u32 = 1;

/// The UDP port that nodes relay packets to, under direct server return.
pub const RELAY_PORT: u16 = 20942;

/// Which flows skip netfilter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct FastPath(u32);

impl FastPath {
    pub const OFF: Self = Self(0);
    pub const ALL: Self = Self(1);
    pub const ESTABLISHED: Self = Self(2);
    pub const POLICY: Self = Self(3);

    /// Whether the programs open some flows by themselves.
    pub fn opens_flows(self) -> bool {
        self == Self::ALL || self == Self::POLICY
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ALL => "all",
            Self::ESTABLISHED => "established",
            Self::POLICY => "policy",
            Self(_) => "off",
        }
    }
}

flags! {
    /// What keeps all of the node's flows from the fast path.
    FastPathBlockers {
        /// The node has IPsec policies, which only the stack applies.
        const IPSEC = 1;
    }
}

flags! {
    /// The families whose frames cross the node's bridges unseen by conntrack.
    UnfilteredBridges {
        const V4 = 1;
        const V6 = 1 << 1;
    }
}

impl UnfilteredBridges {
    pub fn carry(self, address: &Address) -> bool {
        self.contains(if address.is_v4() { Self::V4 } else { Self::V6 })
    }
}

/// Each goes up after a change. What was checked in an earlier one is checked again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Epochs {
    /// For the Service maps, and for the UDP entries of conntrack.
    pub services: u32,
    /// For devices, routes and neighbours.
    pub routes: u32,
}

impl Epochs {
    /// Changes whenever either does.
    pub fn sum(self) -> u32 {
        self.services.wrapping_add(self.routes)
    }
}

/// The agent's word that no firewall rule can tell two flows of one client and backend apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Clearance {
    /// When the agent began to look. All zeros while some rule can.
    pub checked_at: Instant,
    /// Goes up whenever another program has changed the rules.
    pub epoch: u16,
    /// Some rule may treat the replies to a client port up to this one differently.
    pub highest_named_port: u16,
}

impl Clearance {
    /// In milliseconds.
    pub const TERM: u32 = 1000;

    pub fn is_held(self, now: Instant) -> bool {
        self.checked_at != Instant::default() && now.since(self.checked_at) < Self::TERM
    }
}

/// The source ports that flows are given when they need another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl Default for PortRange {
    /// All but the privileged ones.
    fn default() -> Self {
        Self {
            first: 1024,
            last: u16::MAX,
        }
    }
}

/// The one entry of the `settings` map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Settings {
    pub epochs: Epochs,
    pub fast_path: FastPath,
    pub timeouts: Timeouts,
    pub source_ports: PortRange,
    /// The programs open flows past netfilter only while an agent renews this.
    pub lease: Lease,
    pub clearance: Clearance,
    pub obstacles: FastPathBlockers,
    pub unfiltered_bridges: UnfilteredBridges,
    /// Not 0 while the flows are copied to other maps. New ones take the kernel path.
    pub is_frozen: u8,
    pub padding: u8,
}

impl Settings {
    pub fn has_fast_path(&self) -> bool {
        self.fast_path != FastPath::OFF && self.obstacles.is_empty()
    }
}

flags! {
    /// What an address is to this node.
    AddressRole {
        /// The node has it on a device.
        const LOCAL = 1;
        const NODE_PORTS = 1 << 1;
        /// NodePorts for the host alone, as on 127.0.0.1.
        const HOST_NODE_PORTS = 1 << 2;
        const CLUSTER_IP = 1 << 3;
        const LOAD_BALANCER = 1 << 4;
        const EXTERNAL_IP = 1 << 5;
    }
}

impl AddressRole {
    pub const OF_SERVICES: Self = Self::CLUSTER_IP
        .union(Self::LOAD_BALANCER)
        .union(Self::EXTERNAL_IP);
}

flags! {
    DeviceRole {
        const BRIDGE_PORT = 1;
        /// Whatever comes in here counts as a pod's, whichever address it has.
        const FACES_PODS = 1 << 1;
        /// Something else filters or shapes what comes in here, so none of that takes the fast path.
        const GUARDED_IN = 1 << 2;
        /// The same for what goes out.
        const GUARDED_OUT = 1 << 3;
        /// A veth whose other end is in another namespace.
        const HAS_PEER = 1 << 4;
        /// It has several addresses in a family, so only netfilter knows which to masquerade to.
        const MANY_SOURCES = 1 << 5;
        const RUNS_XDP = 1 << 6;
        /// Its driver can send a frame that XDP redirects from another device.
        const TAKES_XDP_FRAMES = 1 << 7;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    /// The sources for masquerading out of this device. All zeros where there is none.
    pub ipv4: Address,
    pub ipv6: Address,
    /// The device that routing sees in this one's place: its bridge, or itself.
    pub routed_as: u32,
    /// That device's link address.
    pub mac: [u16; 3],
    pub role: DeviceRole,
    pub padding: [u8; 5],
}

impl Device {
    /// Its source in the family of `peer`.
    pub fn source_for(&self, peer: &Address) -> &Address {
        if peer.is_v4() { &self.ipv4 } else { &self.ipv6 }
    }
}

flags! {
    /// By which means programs are attached to a device.
    Hooks {
        const TCX = 1;
        const CLSACT = 1 << 1;
        const XDP = 1 << 2;
    }
}

/// How attaching to a device went. Only the CLI reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Attachment {
    pub device: Text<16>,
    pub hooks: Hooks,
    /// Empty when all is well.
    pub problem: Text<239>,
    /// Why the device is guarded, or empty.
    pub guard: Text<128>,
}

assert_size!(Settings = 56, Device = 48, Attachment = 384);
