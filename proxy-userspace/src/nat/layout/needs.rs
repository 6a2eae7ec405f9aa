//! The elements that a frontend needs for each of its backends. There may be thousands, so those
//! that a change leaves alone are never encoded.

use std::iter;

use proxy_common::net::{Address, Family, L4Addr};

use super::{Part, Shared};
use crate::{
    linux::nftables::Value,
    nat::names::{self, Addresses, Scope},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::nat) enum Need {
    /// Under a hint, or a slot's number.
    Backend(Map, u32, L4Addr),
    Address(Addresses, Address),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::nat) enum Map {
    Hinted,
    Backends,
}

/// Sorted, and with one for each key.
#[derive(Default)]
pub(super) struct Needs(Vec<Need>);

impl Needs {
    pub fn new(mut all: Vec<Need>) -> Self {
        // This sort merges the few runs that they come in.
        all.sort();
        // Two backends may have one hash.
        all.dedup_by(|a, b| match (*a, *b) {
            (Need::Backend(map, number, _), Need::Backend(other_map, other, _)) => {
                (map, number) == (other_map, other)
            }
            (a, b) => a == b,
        });
        Self(all)
    }

    /// Adds those that `other` does not have.
    pub fn add_beyond(&self, other: &Self, frontend: &L4Addr, part: &mut Part<'_>) {
        let mut others = other.0.iter().peekable();
        let own = self
            .0
            .iter()
            .filter(|need| iter::from_fn(|| others.next_if(|it| it <= need)).last() != Some(need));
        let scope = Scope::of(frontend);
        let (mut key, mut data) = (scope.key(frontend), Vec::new());
        let (length, maps) = (key.len(), [scope.hinted(), scope.backends()]);
        for &need in own {
            match need {
                Need::Backend(map, number, backend) => {
                    key.truncate(length);
                    key.extend(number.to_ne_bytes());
                    data.clear();
                    data.extend(names::octets(&backend.address));
                    data.extend(names::port(backend.port));
                    (part.contents).add_element(&maps[map as usize], &key, Value::Data(&data));
                }
                Need::Address(kind, address) if part.share(Shared::Address(kind, address)) => {
                    let key = names::octets(&address).repeat(kind.repeats());
                    let set = kind.set(Family::of(address.ip()));
                    part.contents.add_element(set, &key, Value::None);
                }
                Need::Address(..) => {}
            }
        }
    }
}
