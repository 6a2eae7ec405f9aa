//! Addresses, ports and tuples, in one form for both IP families.

use core::{
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use bytemuck::{Pod, Zeroable, cast};

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// An IPv6 address, or an IPv4 address in its mapped form `::ffff:a.b.c.d`.
#[derive(Clone, Copy, Default, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Address {
    pub octets: [u8; 16],
}

/// The order of the octets, without a call to `memcmp`.
impl Ord for Address {
    #[inline]
    fn cmp(&self, other: &Self) -> core::cmp::Ordering {
        u128::from_be_bytes(self.octets).cmp(&u128::from_be_bytes(other.octets))
    }
}

impl PartialOrd for Address {
    fn partial_cmp(&self, other: &Self) -> Option<core::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Address {
    const V4_PREFIX: u32 = u32::from_ne_bytes([0, 0, 0xff, 0xff]);

    /// From an IPv4 address as it lies in a packet.
    pub fn from_v4(wire: u32) -> Self {
        // Stored as wide as it is loaded, or the load would have to wait for the stores.
        cast([0, cast::<_, u64>([Self::V4_PREFIX, wire])])
    }

    pub fn is_v4(&self) -> bool {
        let [first, second, third, _]: [u32; 4] = cast(*self);
        first | second | (third ^ Self::V4_PREFIX) == 0
    }

    /// `0.0.0.0` or `::`, whichever is of this address's family.
    #[must_use]
    pub fn unspecified(&self) -> Self {
        if self.is_v4() {
            Self::from_v4(0)
        } else {
            Self::default()
        }
    }

    /// As [`Tuple::digest`].
    pub fn digest(&self) -> u64 {
        let [high, low]: [u64; 2] = cast(*self);
        (high ^ low).swap_bytes().wrapping_mul(GOLDEN_RATIO)
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.octets).to_canonical()
    }
}

// Two words: the derived comparison would be a call to `memcmp`, a byte at a time on BPF.
impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        let ([a, b], [c, d]): ([u64; 2], [u64; 2]) = (cast(*self), cast(*other));
        (a ^ c) | (b ^ d) == 0
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.octets);
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        let octets = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self { octets }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

/// An IP family. Its number is its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4 = 4,
    V6 = 6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn has(self, ip: IpAddr) -> bool {
        Self::of(ip) == self
    }
}

/// An IP protocol number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Protocol {
    pub number: u8,
}

impl Protocol {
    pub const TCP: Self = Self { number: 6 };
    pub const UDP: Self = Self { number: 17 };
    pub const SCTP: Self = Self { number: 132 };
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::TCP => f.write_str("TCP"),
            Self::UDP => f.write_str("UDP"),
            Self::SCTP => f.write_str("SCTP"),
            Self { number } => number.fmt(f),
        }
    }
}

/// One end of a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct L4Addr {
    pub address: Address,
    pub port: u16,
    pub protocol: Protocol,
    padding: u8,
    more_padding: u32,
}

impl L4Addr {
    pub fn new(address: Address, port: u16, protocol: Protocol) -> Self {
        Self {
            address,
            port,
            protocol,
            padding: 0,
            more_padding: 0,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.port)
    }

    /// As [`Tuple::digest`].
    pub fn digest(&self) -> u64 {
        let rest = u64::from(self.port) | u64::from(self.protocol.number) << 16;
        (self.address.digest().rotate_left(32) ^ rest).wrapping_mul(GOLDEN_RATIO)
    }
}

impl fmt::Display for L4Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.addr(), self.protocol)
    }
}

/// What tells one flow's packets, in one direction, from all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: Protocol,
    /// Tells apart the records of flows that have one tuple in different places.
    pub scope: Scope,
    padding: u16,
}

/// Where a flow has the tuple that its record is filed under.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Scope(u8);

impl Scope {
    /// Before netfilter. Every packet's own tuple has this scope.
    pub const INGRESS: Self = Self(0);
    /// After netfilter and routing.
    pub const ROUTED: Self = Self(1);
    /// Between two ports of a bridge, past both.
    pub const BRIDGED: Self = Self(2);
}

impl Tuple {
    pub fn new(from: L4Addr, to: L4Addr) -> Self {
        Self {
            source: from.address,
            destination: to.address,
            source_port: from.port,
            destination_port: to.port,
            protocol: from.protocol,
            scope: Scope::INGRESS,
            padding: 0,
        }
    }

    pub fn from(&self) -> L4Addr {
        L4Addr::new(self.source, self.source_port, self.protocol)
    }

    pub fn to(&self) -> L4Addr {
        L4Addr::new(self.destination, self.destination_port, self.protocol)
    }

    pub fn words(&self) -> [u64; 5] {
        cast(*self)
    }

    /// Cheap, and not secret. Its upper bits are the best. Pinned maps depend on it, so it changes
    /// only with the layout.
    pub fn digest(&self) -> u64 {
        let [a, b, c, d, rest] = self.words();
        let addresses = (a ^ b ^ (c ^ d).rotate_left(32)).wrapping_mul(GOLDEN_RATIO);
        (addresses.rotate_left(32) ^ rest).wrapping_mul(GOLDEN_RATIO)
    }

    #[must_use]
    pub fn reversed(&self) -> Self {
        Self::new(self.to(), self.from())
    }
}

/// A datagram whose first fragment has been seen.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct DatagramKey {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    pub protocol: Protocol,
    pub padding: [u8; 3],
}

/// What a first fragment tells about the others.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Datagram {
    pub source_port: u16,
    pub destination_port: u16,
    /// The first fragment's length. All fragments take the path that it fits. 0 until it has come.
    pub length: u16,
    /// How many fragments came before the first.
    pub orphans: u16,
}

impl Datagram {
    /// In place of that number, while the agent has the first fragment.
    pub const HELD: u16 = u16::MAX;
}

assert_size!(L4Addr = 24, Tuple = 40, DatagramKey = 40, Datagram = 8);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_address_keeps_its_value_and_family(ip: IpAddr) {
            let ip = ip.to_canonical();
            let address = Address::from(ip);
            prop_assert_eq!(address.ip(), ip);
            prop_assert_eq!(address.is_v4(), ip.is_ipv4());
            prop_assert!(address.unspecified().ip().is_unspecified());
            prop_assert_eq!(address.unspecified().is_v4(), ip.is_ipv4());
        }
    }
}
