//! Which kinds of record may exist. The programs look for no others.

use bytemuck::{Pod, Zeroable};

use super::{Flow, Mode, Role};
use crate::net::Tuple;

/// The kinds beside the roles, which are those of the records in the hash maps.
const TO_THE_NODE: usize = 5;
const YOUNG: usize = 6;
const MASQUERADED: usize = 7;
/// A kind is forgotten once so many sweeps have found none of it. A single sweep could miss a
/// record that is being filed or moved.
const SWEEPS: u8 = 3;

/// Each kind has a byte, so that two CPUs cannot undo each other's. It counts the sweeps down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct InUse([u8; 8]);

impl InUse {
    pub fn is_empty(self) -> bool {
        self.has_only(&[])
    }

    /// In the hash maps.
    pub fn has(self, Role(role): Role) -> bool {
        self.0.get(usize::from(role)).is_some_and(|&left| left != 0)
    }

    pub fn has_young(self) -> bool {
        self.0[YOUNG] != 0
    }

    pub fn has_hashed(self) -> bool {
        !self.has_only(&[YOUNG, TO_THE_NODE])
    }

    pub fn has_reverse_entries(self) -> bool {
        self.has(Role::OWNED) || self.has(Role::PASSING)
    }

    /// Whether every record is of an owned flow that neither comes from the node nor is addressed to it.
    /// Then no packet from the node or to it has anything to do with one.
    pub fn has_only_pods_flows(self) -> bool {
        self.has_only(&[YOUNG, Role::OWNED.0.into()])
    }

    #[inline]
    fn has_only(self, kinds: &[usize]) -> bool {
        let theirs = kinds.iter().fold(0, |bits, kind| bits | 0xff << (8 * kind));
        u64::from_le_bytes(self.0) & !theirs == 0
    }

    pub fn insert(&mut self, key: &Tuple, flow: &Flow) {
        let mut set = |kind: usize| {
            // A needless write would take the line from the other CPUs.
            if let Some(left) = self.0.get_mut(kind).filter(|left| **left != SWEEPS) {
                *left = SWEEPS;
            }
        };
        if flow.mode.contains(Mode::TO_THE_NODE) {
            set(TO_THE_NODE);
        }
        if flow.mode.contains(Mode::YOUNG) {
            return set(YOUNG);
        }
        set(flow.role.0.into());
        if flow.is_masqueraded(key) {
            set(MASQUERADED);
        }
    }

    /// As it stands after a sweep that has `found` these kinds.
    #[must_use]
    pub fn swept(mut self, found: Self) -> Self {
        for (left, found) in self.0.iter_mut().zip(found.0) {
            *left = left.saturating_sub(1).max(found);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_forgotten_only_when_several_sweeps_have_found_none() {
        let (mut passing, none) = (InUse::default(), InUse::default());
        passing.insert(
            &Tuple::default(),
            &Flow {
                role: Role::PASSING,
                ..Flow::default()
            },
        );
        let missed_twice = passing.swept(none).swept(none);
        assert!(missed_twice.has(Role::PASSING) && !missed_twice.has_only_pods_flows());
        assert_eq!(missed_twice.swept(passing), passing);
        assert!(missed_twice.swept(none).is_empty());
    }
}
