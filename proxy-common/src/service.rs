//! Where new flows go: frontends, the Service ports behind them, and their backends.

use core::{cmp::Ordering, ops::Deref};

use bytemuck::{Pod, Zeroable};

use crate::{
    balance::Algorithm,
    net::{Address, Protocol},
};

/// Names one port of one Service, in one IP family, for as long as it exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct ServiceId {
    pub id: u32,
}

impl ServiceId {
    /// On a flow: no Service's. On a range: the pods'.
    pub const NONE: Self = Self { id: 0 };
}

/// Of two Services that claim one socket, the lower kind wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct FrontendKind(u8);

impl FrontendKind {
    pub const CLUSTER_IP: Self = Self(0);
    pub const LOAD_BALANCER: Self = Self(1);
    pub const EXTERNAL_IP: Self = Self(2);
    /// Filed under the family's unspecified address.
    pub const NODE_PORT: Self = Self(3);

    pub fn name(self) -> &'static str {
        match self {
            Self::CLUSTER_IP => "ClusterIP",
            Self::LOAD_BALANCER => "LoadBalancer",
            Self::EXTERNAL_IP => "ExternalIP",
            Self::NODE_PORT => "NodePort",
            Self(_) => "unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct ClientKind(u8);

impl ClientKind {
    pub const OUTSIDE: Self = Self(0);
    pub const POD: Self = Self(1);
    pub const HOST: Self = Self(2);
}

flags! {
    /// How a frontend treats one kind of client.
    ClientPolicy {
        /// Pick from the local set, not the cluster's.
        const LOCAL_SET = 1;
        const MASQUERADE = 1 << 1;
        /// Serve only the sources listed in `ranges`.
        const CHECK_SOURCE = 1 << 2;
        /// In place of masquerading: serve a local backend as it is, and relay to one that has an
        /// entry in `homes`, whose node answers the client directly.
        const DIRECT_RETURN = 1 << 3;
    }
}

/// A socket that clients connect to. The agent settles all policy, and the programs only look it up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Frontend {
    pub service: ServiceId,
    pub kind: FrontendKind,
    pub pods: ClientPolicy,
    pub host: ClientPolicy,
    pub outside: ClientPolicy,
}

impl Frontend {
    pub fn policy(&self, client: ClientKind) -> ClientPolicy {
        match client {
            ClientKind::POD => self.pods,
            ClientKind::HOST => self.host,
            _ => self.outside,
        }
    }
}

/// One Service port. Replacing this value switches all its frontends to another list of backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Service {
    /// Which list in `backends` is current. It holds the cluster set, then the local set.
    pub generation: u32,
    pub cluster_set: u32,
    pub local_set: u32,
    /// How long a client sticks to its backend, in milliseconds. 0 without affinity.
    pub affinity: u32,
    pub algorithm: Algorithm,
    pub traits: Traits,
    pub padding: [u8; 3],
}

flags! {
    Traits {
        /// The weights within one of its sets differ.
        const WEIGHTED = 1;
        /// The agent must learn which of its backends answer.
        const FAILS_OVER = 1 << 1;
    }
}

impl Service {
    /// Whether its sets have tables in `maglev`. A random place in one is a pick by weight.
    pub fn has_tables(&self) -> bool {
        self.algorithm == Algorithm::MAGLEV || self.traits.contains(Traits::WEIGHTED)
    }

    /// Where in the list the set for `policy` starts, and its length.
    pub fn set(&self, policy: ClientPolicy) -> (u32, u32) {
        if policy.contains(ClientPolicy::LOCAL_SET) {
            (self.cluster_set, self.local_set)
        } else {
            (0, self.cluster_set)
        }
    }
}

/// A place in one list of backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Slot {
    pub service: ServiceId,
    pub generation: u32,
    pub index: u32,
}

flags! {
    /// What is known of one endpoint of one Service port.
    EndpointState {
        const READY = 1;
        const SERVING = 1 << 1;
        const TERMINATING = 1 << 2;
        const ON_THIS_NODE = 1 << 3;
        /// Pods reach it without the CNI's masquerade.
        const ON_POD_NETWORK = 1 << 4;
        const IN_CLUSTER_SET = 1 << 5;
        const IN_LOCAL_SET = 1 << 6;
        /// Its slice names no node, so it may be on this one.
        const ON_UNKNOWN_NODE = 1 << 7;
    }
}

impl EndpointState {
    pub const IN_ANY_SET: Self = Self::IN_CLUSTER_SET.union(Self::IN_LOCAL_SET);

    /// Whether flows that could move stay with it. With `publishNotReadyAddresses`, an endpoint
    /// is ready, and so gets new flows, without serving.
    pub fn keeps_flows(self) -> bool {
        self.intersects(Self::SERVING | Self::READY)
    }

    pub fn is_eligible(self, policy: ClientPolicy) -> bool {
        self.contains(if policy.contains(ClientPolicy::LOCAL_SET) {
            Self::IN_LOCAL_SET
        } else {
            Self::IN_CLUSTER_SET
        })
    }
}

flags! {
    /// The sets that an endpoint would be in if it answered, and how the agent knows that it does not.
    PassedOver {
        const IN_CLUSTER_SET = EndpointState::IN_CLUSTER_SET.bits();
        const IN_LOCAL_SET = EndpointState::IN_LOCAL_SET.bits();
        /// The other backends answer many flows. Without this, it used to answer the node's probe.
        const BY_COMPARISON = 1;
    }
}

impl PassedOver {
    pub fn sets(self) -> EndpointState {
        EndpointState::from_bits_retain(self.difference(Self::BY_COMPARISON).bits())
    }

    pub fn cause(self) -> &'static str {
        if self.contains(Self::BY_COMPARISON) {
            "only_others_answer"
        } else {
            "probe_unanswered"
        }
    }
}

/// An endpoint's standing in one Service port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct EndpointStatus {
    pub state: EndpointState,
    pub passed_over: PassedOver,
    pub weight: u16,
    /// Since when it is passed over, in seconds since 1970, or 0.
    pub since: u32,
}

impl EndpointStatus {
    pub const DEFAULT_WEIGHT: u16 = 100;

    pub fn is_passed_over(&self) -> bool {
        !self.passed_over.is_empty()
    }

    /// Whether it is in any of these sets, or would be if it answered.
    pub fn belongs_in(&self, sets: EndpointState) -> bool {
        (self.state | self.passed_over.sets()).intersects(sets)
    }
}

impl From<EndpointState> for EndpointStatus {
    fn from(state: EndpointState) -> Self {
        Self {
            state,
            weight: Self::DEFAULT_WEIGHT,
            ..Self::default()
        }
    }
}

impl Deref for EndpointStatus {
    type Target = EndpointState;

    fn deref(&self) -> &EndpointState {
        &self.state
    }
}

/// A socket as an endpoint of one Service port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct BackendKey {
    pub service: ServiceId,
    pub port: u16,
    padding: u16,
    pub address: Address,
}

impl BackendKey {
    pub fn new(service: ServiceId, address: Address, port: u16) -> Self {
        Self {
            service,
            port,
            padding: 0,
            address,
        }
    }
}

flags! {
    /// What is known of a socket that is an endpoint of some Service port.
    Target {
        const ON_THIS_NODE = 1;
    }
}

/// A key of the `ranges` trie: a Service port's allowed sources, or the pods' addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Range {
    pub prefix_bits: u32,
    pub service: ServiceId,
    pub address: Address,
}

impl Range {
    /// `prefix` counts within the 128 bits of an [`Address`].
    pub fn new(service: ServiceId, address: Address, prefix: u8) -> Self {
        Self {
            prefix_bits: u32::BITS + u32::from(prefix),
            service,
            address,
        }
    }
}

// By Service port first, as the other keys are, though the trie wants the length first in memory.
impl Ord for Range {
    fn cmp(&self, other: &Self) -> Ordering {
        let fields = |range: &Self| (range.service, range.address, range.prefix_bits);
        fields(self).cmp(&fields(other))
    }
}

impl PartialOrd for Range {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// What a [`ServiceId`] stands for. Only the agent and the CLI read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct ServiceName {
    pub namespace: Text<64>,
    pub name: Text<64>,
    pub port_name: Text<64>,
    pub protocol: Protocol,
    pub ip_version: u8,
}

/// UTF-8, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Text<const N: usize> {
    pub text: [u8; N],
}

impl<const N: usize> Text<N> {
    /// Keeps as many whole characters as fit.
    pub fn new(whole: &str) -> Self {
        let mut text = [0; N];
        let fitting = whole.bytes().take(whole.floor_char_boundary(N));
        for (slot, byte) in text.iter_mut().zip(fitting) {
            *slot = byte;
        }
        Self { text }
    }

    pub fn as_str(&self) -> &str {
        let text = self
            .text
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        text.utf8_chunks().next().map_or("", |chunk| chunk.valid())
    }
}

assert_size!(
    Frontend = 8,
    Service = 24,
    EndpointStatus = 8,
    Slot = 12,
    BackendKey = 24,
    Range = 24,
    ServiceName = 194,
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_set_has_its_own_part_of_the_list() {
        let service = Service {
            cluster_set: 3,
            local_set: 2,
            ..Service::default()
        };
        assert_eq!(service.set(ClientPolicy::empty()), (0, 3));
        assert_eq!(service.set(ClientPolicy::LOCAL_SET), (3, 2));
    }

    #[test]
    fn text_is_cut_between_characters() {
        assert_eq!(Text::<4>::new("ab").as_str(), "ab");
        assert_eq!(Text::<4>::new("abcé").as_str(), "abc");
    }
}
