//! The node's limits. A Service is measured against them before anything of it is written.

use std::{fmt, ops};

/// What a node has only so much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Ports,
    Frontends,
    Addresses,
    Ranges,
    Endpoints,
    /// Places in lists of backends. An endpoint that is in both of a port's sets has two.
    Slots,
    Loads,
    BackendNodes,
    /// The table has an element for each backend of each frontend. This and the next are limited
    /// for each Service, since all others wait while the kernel takes one Service in.
    Pairs,
    /// Under affinity, such a pair takes rules and a set, in time that grows with their square.
    StickyPairs,
}

impl Resource {
    const ALL: [Self; 10] = [
        Self::Ports,
        Self::Frontends,
        Self::Addresses,
        Self::Ranges,
        Self::Endpoints,
        Self::Slots,
        Self::Loads,
        Self::BackendNodes,
        Self::Pairs,
        Self::StickyPairs,
    ];

    /// Some maps are a little larger. A new endpoint is written before the old one is removed,
    /// and the node may get more addresses, and both must work at the limit too.
    pub fn limit(self) -> usize {
        match self {
            Self::Ports => 65_536,
            Self::Frontends | Self::Ranges => 131_072,
            Self::Addresses => 130_000,
            Self::Endpoints | Self::Slots => 500_000,
            Self::Loads | Self::BackendNodes => 250_000,
            Self::Pairs => 2_000_000,
            Self::StickyPairs => 10_000,
        }
    }
}

/// The same on every node and at every size, so that it makes one Event.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self {
            Self::Ports => "Service ports on a node",
            Self::Frontends => "frontends on a node",
            Self::Addresses => "addresses on a node",
            Self::Ranges => "source ranges on a node",
            Self::Endpoints | Self::Slots => "endpoints on a node",
            Self::Loads => "endpoints under least-connections on a node",
            Self::BackendNodes => "endpoints with direct server return on a node",
            Self::Pairs => "pairs of a frontend and an endpoint in a Service",
            Self::StickyPairs => "pairs of a frontend and an endpoint in a Service with affinity",
        };
        write!(f, "the limit of {} {what}", self.limit())
    }
}

/// So much of each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts([usize; Resource::ALL.len()]);

impl Amounts {
    pub fn beyond(mut self, other: &Self) -> Self {
        for resource in Resource::ALL {
            self[resource] = self[resource].saturating_sub(other[resource]);
        }
        self
    }

    /// The first resource that has no room for this much more than is `taken`.
    pub fn shortage(&self, taken: &Self) -> Option<Resource> {
        let mut all = Resource::ALL.into_iter();
        all.find(|&it| self[it] > it.limit().saturating_sub(taken[it]))
    }
}

impl ops::Index<Resource> for Amounts {
    type Output = usize;

    fn index(&self, resource: Resource) -> &usize {
        &self.0[resource as usize]
    }
}

impl ops::IndexMut<Resource> for Amounts {
    fn index_mut(&mut self, resource: Resource) -> &mut usize {
        &mut self.0[resource as usize]
    }
}
