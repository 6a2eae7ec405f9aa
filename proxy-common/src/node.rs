//! What the programs know of the node: its settings, devices and addresses.

use bytemuck::{Pod, Zeroable};

use crate::{
    net::{Address, Protocol},
    service::Text,
    time::Timeouts,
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

    pub fn name(self) -> &'static str {
        match self {
            Self::ALL => "all",
            Self::ESTABLISHED => "established",
            Self(_) => "off",
        }
    }
}

flags! {
    /// What keeps the whole node's flows from the shortcut.
    Obstacles {
        /// The node has IPsec policies, which only the stack applies.
        const IPSEC = 1;
        /// Conntrack would call a TCP connection invalid once it has missed part of it. This
        /// matters only under [`FastPath::ESTABLISHED`].
        const STRICT_CONNTRACK = 1 << 1;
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
    /// Goes up after each change of backends, routes or neighbours. A flow that was last checked
    /// in another epoch is checked again on its next packet.
    pub epoch: u32,
    pub fast_path: FastPath,
    pub timeouts: Timeouts,
    pub source_ports: PortRange,
    /// The firewall mark by which CNIs know that the proxy will masquerade a packet.
    pub masquerade_mark: u32,
    pub obstacles: Obstacles,
    /// Not 0 while kube-proxy may have begun connections that have no record yet. A packet from
    /// the middle of an unknown one is then left to conntrack.
    pub is_taking_over: u8,
    pub padding: [u8; 6],
}

impl Settings {
    /// Whether flows that netfilter has passed may go on to skip it.
    pub fn promotes(&self, protocol: Protocol) -> bool {
        let obstacles = match protocol {
            Protocol::TCP => Obstacles::all(),
            Protocol::UDP => Obstacles::IPSEC,
            // Conntrack follows SCTP by chunks that the programs do not read.
            _ => return false,
        };
        self.fast_path == FastPath::ESTABLISHED && !self.obstacles.intersects(obstacles)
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
    }
}

flags! {
    DeviceRole {
        const BRIDGE_PORT = 1;
        /// Whatever comes in here counts as a pod's, whichever address it has.
        const FACES_PODS = 1 << 1;
        /// Something else filters or shapes what comes in here, so none of that is shortcut.
        const GUARDED_IN = 1 << 2;
        /// The same for what goes out. TC's shortcut passes that, but XDP's would not.
        const GUARDED_OUT = 1 << 3;
        /// A veth whose other end is in another namespace.
        const HAS_PEER = 1 << 4;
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

assert_size!(Settings = 48, Device = 48, Attachment = 384);
