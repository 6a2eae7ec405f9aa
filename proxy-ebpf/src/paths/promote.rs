//! Applies the agent's [`Decision`] to both entries of a flow.

use proxy_common::{fast::Decision, net::Tuple};

use crate::{
    bpf::{
        self,
        maps::{FAST, Find as _},
    },
    packet::skb::Skb,
};

#[inline(always)]
pub fn run(skb: Skb) -> Option<()> {
    let mut decision = Decision::default();
    skb.read(Decision::OFFSET, &mut decision)?;
    let [client, backend] = &decision.keys;
    apply(&decision, [client, backend], true);
    apply(&decision, [backend, client], false);
    Some(())
}

/// Leaves out an entry that has gone, or that has another twin by now.
#[inline(always)]
fn apply(decision: &Decision, [key, twin_key]: [&Tuple; 2], leads: bool) {
    let now = bpf::now();
    if let Some(entry) = FAST.find_mut(key).filter(|it| it.twin_key() == *twin_key) {
        decision.apply(entry, leads, now);
    }
}
