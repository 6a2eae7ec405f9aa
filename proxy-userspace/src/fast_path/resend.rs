//! Gives the kernel back a fragment that had to wait until conntrack knew its flow.

use anyhow::{Context as _, Result};
use aya::programs::{TestRun as _, TestRunOptions};
use proxy_common::request::HeldFrame;

use crate::bpf::programs::Resender;

pub fn resend(resender: &mut Resender, held: &HeldFrame) -> Result<()> {
    let bytes = held.bytes.get(..held.length.into()).unwrap_or_default();
    // A test run takes only Ethernet, whose header the kernel drops again for such a device.
    let link_header = match (held.link_header, held.key.source.is_v4()) {
        (0, true) => &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x08, 0x00][..],
        (0, false) => &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x86, 0xdd],
        _ => &[],
    };
    // The start of `struct __sk_buff`, up to `ifindex`.
    let context = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, held.device];
    let options = TestRunOptions {
        data_in: Some(&[link_header, bytes].concat()),
        ctx_in: Some(bytemuck::cast_slice(&context)),
        ..TestRunOptions::default()
    };
    resender
        .program()?
        .test_run(options)
        .context("resending a fragment")?;
    Ok(())
}
