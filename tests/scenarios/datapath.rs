//! How packets are carried, and what the node sees of them.

pub mod bytecode;
pub mod direct_return;
pub mod fast_path;
pub mod firewall;
pub mod flows;
pub mod hairpin;
pub mod host;
pub mod middleboxes;
pub mod overload;
pub mod packets;
pub mod reuse;
pub mod two_uplinks;

pub fn scenarios() -> Vec<lab::Scenario> {
    [
        bytecode::scenarios(),
        direct_return::scenarios(),
        fast_path::scenarios(),
        firewall::scenarios(),
        flows::scenarios(),
        middleboxes::scenarios(),
        hairpin::scenarios(),
        host::scenarios(),
        overload::scenarios(),
        packets::scenarios(),
        reuse::scenarios(),
        two_uplinks::scenarios(),
    ]
    .concat()
}
