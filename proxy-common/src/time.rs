//! The clock that flows are stamped with.

use bytemuck::{Pod, Zeroable};

/// A reading of `CLOCK_MONOTONIC_COARSE`, in milliseconds. It wraps every 49 days.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Instant {
    pub millis: u32,
}

impl Instant {
    /// The longest span that [`Instant::since`] can tell, in milliseconds: 24 days.
    pub const LONGEST_SPAN: u32 = i32::MAX.cast_unsigned();

    #[expect(clippy::cast_possible_truncation, reason = "the clock wraps")]
    pub fn from_nanos(nanos: u64) -> Self {
        Self {
            millis: (nanos / 1_000_000) as u32,
        }
    }

    /// Milliseconds since `earlier`, or 0 if another CPU stamped it just after `self` was read.
    pub fn since(self, earlier: Self) -> u32 {
        let span = self.millis.wrapping_sub(earlier.millis);
        if span > Self::LONGEST_SPAN { 0 } else { span }
    }
}

/// How long a flow may be idle, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Timeouts {
    pub opening: u32,
    pub established: u32,
    pub half_closed: u32,
    pub closed: u32,
    /// Unanswered UDP, or one short exchange such as a DNS query.
    pub udp: u32,
    pub udp_stream: u32,
}

impl Default for Timeouts {
    /// What conntrack allows on a node that runs kube-proxy. A closed flow lasts for TIME-WAIT.
    fn default() -> Self {
        const SECOND: u32 = 1000;
        const HOUR: u32 = 3600 * SECOND;
        Self {
            opening: 120 * SECOND,
            established: 24 * HOUR,
            half_closed: HOUR,
            closed: 60 * SECOND,
            udp: 30 * SECOND,
            udp_stream: 120 * SECOND,
        }
    }
}

assert_size!(Timeouts = 24);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_survive_the_wrap_and_are_never_negative() {
        let before = Instant {
            millis: u32::MAX - 4,
        };
        let after = Instant { millis: 5 };
        assert_eq!(after.since(before), 10);
        assert_eq!(before.since(after), 0);
    }
}
