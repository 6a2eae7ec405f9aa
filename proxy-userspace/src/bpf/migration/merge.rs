//! Makes one record of two that the old and the new programs have kept under one key.

use proxy_common::{
    flow::{Flow, Leg, Sent},
    time::Instant,
};

/// Returns `None` if `known`, the new programs' record, already says it all.
pub fn merged(old: &Flow, known: &Flow) -> Option<Flow> {
    let identity = |flow: &Flow| (flow.opened_at, flow.seed);
    let flow = if identity(old) == identity(known) {
        let is_known_later = last_seen(known).since(last_seen(old)) > 0;
        Flow {
            forward: leg(&old.forward, &known.forward),
            reply: leg(&old.reply, &known.reply),
            ..*if is_known_later { known } else { old }
        }
    } else if known.opened_at.since(old.opened_at) > 0 {
        *known
    } else {
        *old
    };
    (bytemuck::bytes_of(&flow) != bytemuck::bytes_of(known)).then_some(flow)
}

fn last_seen(flow: &Flow) -> Instant {
    let (forward, reply) = (flow.forward.seen_at, flow.reply.seen_at);
    if reply.since(forward) > 0 {
        reply
    } else {
        forward
    }
}

/// A reset counts only until the next packet. All else that was sent stays sent.
fn leg(old: &Leg, known: &Leg) -> Leg {
    let (earlier, later) = match known.seen_at.since(old.seen_at) {
        0 => (known, old),
        _ => (old, known),
    };
    let lapsed = if earlier.seen_at == later.seen_at {
        Sent::empty()
    } else {
        Sent::RST
    };
    Leg {
        sent: later.sent | (earlier.sent - lapsed),
        ..*later
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proxy_common::{
        flow::{Direction, Phase},
        net::Protocol,
        segment::{Control, Segment},
    };

    use super::*;

    fn opened(start: u32) -> Flow {
        let mut flow = Flow {
            opened_at: Instant { millis: start },
            ..Flow::default()
        };
        see(&mut flow, Direction::Forward, Control::SYN, 0);
        see(&mut flow, Direction::Reply, Control::SYN | Control::ACK, 0);
        see(&mut flow, Direction::Forward, Control::ACK, 0);
        flow
    }

    fn see(flow: &mut Flow, direction: Direction, control: Control, after: u32) {
        let now = Instant {
            millis: flow.opened_at.millis.wrapping_add(after),
        };
        flow.observe(
            direction,
            &Segment {
                control,
                ..Segment::default()
            },
            now,
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_close_that_each_side_saw_half_of_is_whole(start: u32, at: [u8; 3]) {
            let (mut old, mut known) = (opened(start), opened(start));
            see(&mut old, Direction::Forward, Control::FIN | Control::ACK, at[0].into());
            see(&mut known, Direction::Reply, Control::FIN | Control::ACK, at[1].into());
            see(&mut known, Direction::Forward, Control::ACK, at[2].into());
            let flow = merged(&old, &known).unwrap();
            prop_assert_eq!(flow.phase(Protocol::TCP), Phase::Closed);
            prop_assert!(merged(&old, &flow).is_none(), "merging again changes it");
        }

        #[test]
        fn of_two_flows_the_younger_stands(start in u32::MAX - 999.., gap in 1..2000_u32) {
            let (older, younger) = (opened(start), opened(start.wrapping_add(gap)));
            prop_assert!(merged(&older, &younger).is_none());
            prop_assert_eq!(merged(&younger, &older).unwrap().opened_at, younger.opened_at);
        }
    }
}
