//! An entry to add to conntrack, for a flow that something else has translated so far.

use proxy_common::{
    flow::Direction,
    net::{Protocol, Tuple},
};

use super::entry::{
    MARK, PROTOCOL_INFO, REPLY, STATUS, TIMEOUT, name_tuple, status, tcp, write_address,
    write_tuple,
};
use crate::linux::netlink::Writer;

const WINDOW_SCALES: [u16; 2] = [2, 3];
const WINDOW_IS_SCALED: u8 = 1;
const LARGEST_SCALE: u8 = 14;

pub struct Translation {
    pub original: Tuple,
    /// As the backend gets it.
    pub delivered: Tuple,
    pub is_answered: bool,
    /// The side of a connection that has sent its FIN.
    pub closed_by: Option<Direction>,
    /// In seconds.
    pub timeout: u32,
    pub mark: u32,
}

impl Translation {
    pub(super) fn write(&self, request: &mut Writer) {
        const NAT_SOURCE: u16 = 6;
        const NAT_DESTINATION: u16 = 13;
        const FIRST_ADDRESS: [u16; 2] = [1, 4];
        const PORT_RANGE: u16 = 3;
        const FIRST_PORT: u16 = 1;

        name_tuple(request, &self.original);
        request.nest(REPLY, |inner| write_tuple(inner, &self.original.reversed()));
        for (kind, socket) in [
            (NAT_DESTINATION, self.delivered.to()),
            (NAT_SOURCE, self.delivered.from()),
        ] {
            request.nest(kind, |nat| {
                write_address(nat, FIRST_ADDRESS, socket.address);
                nat.nest(PORT_RANGE, |range| {
                    range.put(FIRST_PORT, socket.port.to_be_bytes());
                });
            });
        }
        let answered = if self.is_answered {
            status::SEEN_REPLY | status::ASSURED
        } else {
            0
        };
        request
            .be32(STATUS, status::CONFIRMED | answered)
            .be32(TIMEOUT, self.timeout)
            .be32(MARK, self.mark);
        if self.original.protocol == Protocol::TCP {
            let state = if self.closed_by.is_some() {
                tcp::CLOSE_WAIT
            } else {
                tcp::ESTABLISHED
            };
            request.nest(PROTOCOL_INFO, |info| {
                info.nest(tcp::INFO, |inner| {
                    // Conntrack has not seen the handshake, so it must allow for any window.
                    // It lets a SYN replace a closed connection only if it knows who closed that.
                    let flags = |side| {
                        let closed = tcp::CLOSED_FIRST * u8::from(self.closed_by == Some(side));
                        [WINDOW_IS_SCALED | tcp::BE_LIBERAL | closed; 2]
                    };
                    inner
                        .put(tcp::STATE, [state])
                        .put(WINDOW_SCALES[0], [LARGEST_SCALE])
                        .put(WINDOW_SCALES[1], [LARGEST_SCALE])
                        .put(tcp::ORIGINAL_FLAGS, flags(Direction::Forward))
                        .put(tcp::REPLY_FLAGS, flags(Direction::Reply));
                });
            });
        }
    }
}
