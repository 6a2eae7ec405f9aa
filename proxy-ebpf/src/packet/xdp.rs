//! A frame, as XDP sees it.

use aya_ebpf::{
    bindings::{xdp_action::XDP_TX, xdp_md},
    helpers::{bpf_redirect, bpf_xdp_adjust_head, bpf_xdp_get_buff_len},
    programs::XdpContext,
};
use proxy_common::checksum::Sum;

use crate::packet::frame::{Change, Frame, field};

#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

impl From<XdpContext> for Xdp {
    fn from(xdp: XdpContext) -> Self {
        Self(xdp.ctx)
    }
}

impl Xdp {
    pub fn device(self) -> u32 {
        field!(self.ingress_ifindex)
    }

    /// The verdict that sends the frame out of `device`.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "verdicts are small"
    )]
    pub fn send(self, device: u32) -> u32 {
        if device == self.device() {
            return XDP_TX;
        }
        // SAFETY: The helper takes only numbers.
        unsafe { bpf_redirect(device, 0) as u32 }
    }

    pub fn grow_front(self, length: u16) -> Option<()> {
        // SAFETY: The pointer is the program's context, and no reference into the frame is alive.
        (unsafe { bpf_xdp_adjust_head(self.0, -i32::from(length)) } == 0).then_some(())
    }
}

impl Frame for Xdp {
    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        (field!(self.data) as usize, field!(self.data_end) as usize)
    }

    #[inline(always)]
    fn is_as_long_as(self, length: u16) -> bool {
        let (start, end) = self.bounds();
        // SAFETY: The pointer is the program's context.
        end - start >= length.into() || unsafe { bpf_xdp_get_buff_len(self.0) } >= length.into()
    }

    #[inline(always)]
    fn update_checksum(self, offset: u16, change: Change, is_udp: bool) -> Option<()> {
        let change = change.addresses + change.message;
        self.with(offset, |checksum| {
            let _ = if is_udp {
                change.apply_to_udp(checksum)
            } else {
                change.apply(checksum)
            };
        })
    }

    /// A frame has no sum but those within it.
    #[inline(always)]
    fn note_change(self, _: Sum) {}
}
