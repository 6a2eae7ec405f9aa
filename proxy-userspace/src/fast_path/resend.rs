//! Gives the kernel back a fragment that had to wait until conntrack knew its flow.

use anyhow::Result;
use proxy_common::request::HeldFrame;

use crate::bpf::programs::{RESEND, Runner};

pub fn resend(runner: &mut Runner, held: &HeldFrame) -> Result<()> {
    let bytes = held.bytes.get(..held.length.into()).unwrap_or_default();
    // A test run takes only Ethernet, whose header the kernel drops again for such a device.
    let link_header = match (held.link_header, held.key.source.is_v4()) {
        (0, true) => &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x08, 0x00][..],
        (0, false) => &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x86, 0xdd],
        _ => &[],
    };
    // The start of `struct __sk_buff`, up to `ifindex`.
    let context = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, held.device];
    let frame = [link_header, bytes].concat();
    runner.run(RESEND, &frame, Some(bytemuck::cast_slice(&context)))
}
