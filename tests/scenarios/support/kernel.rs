//! Reads and disturbs a node's BPF state from outside the agent.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, Map, MapData, PerCpuArray},
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        tc::{NlOptions, TcAttachOptions},
    },
};
use bytemuck::Pod;
use lab::{Arrival, Load, Machine, Protocol, eventually};
use proxy_common::{
    flow::{Flow, Role},
    net::{self, Tuple},
    node::Settings,
    young::{Bucket, Record, WAYS},
};
use serde_json::Value;

pub const PINS: &str = "/sys/fs/bpf/sluice";

pub fn entries<K: Pod, V: Pod>(node: &Machine, map: &str) -> Result<Vec<(K, V)>> {
    fn read<T: Pod>(digits: &Value) -> Result<T> {
        let byte = |text: &Value| u8::from_str_radix(text.as_str()?.get(2..)?, 16).ok();
        let bytes = digits.as_array().into_iter().flatten().map(byte);
        let bytes: Vec<_> = bytes.collect::<Option<_>>().context("not bytes")?;
        bytemuck::try_pod_read_unaligned(&bytes)
            .ok()
            .context("another layout")
    }
    let dump = node.run(&format!("bpftool -j map dump pinned {PINS}/maps/{map}"))?;
    let dump: Vec<Value> = serde_json::from_str(&dump)?;
    // An entry that goes during the dump has an error in place of its value.
    let whole = dump.iter().filter(|entry| entry["value"].is_array());
    whole
        .map(|entry| Ok((read(&entry["key"])?, read(&entry["value"])?)))
        .collect()
}

/// Of the hash maps and of the table of young flows.
pub fn records(node: &Machine) -> Result<Vec<(Tuple, Flow)>> {
    let open = |name| {
        node.enter(|| {
            Ok(Map::Array(MapData::from_pin(format!(
                "{PINS}/maps/{name}"
            ))?))
        })
    };
    let buckets = Array::<_, [u8; size_of::<Bucket>()]>::try_from(open("young_buckets")?)?;
    let young = Array::<_, [u8; size_of::<Record>()]>::try_from(open("young_flows")?)?;
    let mut records = [entries(node, "flows")?, entries(node, "flows_lru")?].concat();
    for (bucket, first) in buckets.iter().zip((0..).step_by(WAYS as usize)) {
        let tags = bytemuck::pod_read_unaligned::<Bucket>(&bucket?).tags;
        for (_, slot) in tags.into_iter().zip(first..).filter(|&(tag, _)| tag != 0) {
            let Record { key, flow } = bytemuck::pod_read_unaligned(&young.get(&slot, 0)?);
            records.push((key, flow));
        }
    }
    Ok(records)
}

pub fn put<K: Pod, V: Pod>(node: &Machine, map: &str, key: &K, value: &V) -> Result<()> {
    let (key, value) = (spelt(key), spelt(value));
    let line = format!("bpftool map update pinned {PINS}/maps/{map} key {key} value {value}");
    node.run(&line).map(drop)
}

pub fn spelt<T: Pod>(value: &T) -> String {
    let bytes = bytemuck::bytes_of(value).iter().map(u8::to_string);
    bytes.collect::<Vec<_>>().join(" ")
}

pub fn settings(node: &Machine) -> Result<Settings> {
    Ok(entries::<u32, _>(node, "settings")?[0].1)
}

pub fn index_of(node: &Machine, device: &str) -> Result<u32> {
    let index = node.run(&format!("cat /sys/class/net/{device}/ifindex"))?;
    Ok(index.trim().parse()?)
}

/// The names of a TCX hook's programs, in the order in which they run.
pub fn tcx_chain(node: &Machine, device: &str, hook: TcAttachType) -> Result<Vec<String>> {
    let (_, programs) = node.enter(|| Ok(SchedClassifier::query_tcx(device, hook)?))?;
    let names = programs.iter().map(|it| it.name_as_str().unwrap_or("?"));
    Ok(names.map(str::to_owned).collect())
}

/// Waits until `read` returns `expected`.
pub fn becomes<T, U>(what: &str, expected: &U, read: impl Fn() -> Result<T>) -> Result<()>
where
    T: PartialEq<U> + std::fmt::Debug,
    U: std::fmt::Debug,
{
    eventually(&format!("{what} is {expected:?}"), || {
        let found = read()?;
        ensure!(found == *expected, "it is {found:?}");
        Ok(())
    })
}

#[derive(Clone, Copy)]
pub enum Place {
    First,
    Last,
    Classic,
}

/// Another's TC program, until it is dropped. It counts and drops the UDP of one IPv4 client.
pub struct ForeignProgram(Ebpf);

impl ForeignProgram {
    pub fn new(client: Option<IpAddr>) -> Result<Self> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lab-probes.o"));
        let mut foreign = Self(EbpfLoader::new().load(object)?);
        let load = Load {
            client: match client {
                Some(IpAddr::V4(client)) => client.octets(),
                _ => [255; 4],
            },
            node: [0; 4],
            backend: [0; 4],
            backend_port: [0; 2],
        };
        Array::try_from(foreign.0.map_mut("LOAD").context("no LOAD")?)?.set(0, load, 0)?;
        foreign.program()?.load()?;
        Ok(foreign)
    }

    /// [`Place::Classic`] needs a qdisc, and lasts as long as that does.
    pub fn on(
        mut self,
        node: &Machine,
        device: &str,
        hook: TcAttachType,
        place: Place,
    ) -> Result<Self> {
        let options = match place {
            Place::First => TcAttachOptions::TcxOrder(LinkOrder::first()),
            Place::Last => TcAttachOptions::TcxOrder(LinkOrder::last()),
            Place::Classic => TcAttachOptions::Netlink(NlOptions::default()),
        };
        let program = self.program()?;
        node.enter(|| {
            let id = program.attach_with_options(device, hook, options)?;
            // Detaching a classic filter would go by the index, in whichever namespace.
            if matches!(place, Place::Classic) {
                std::mem::forget(program.take_link(id)?);
            }
            Ok(())
        })?;
        Ok(self)
    }

    pub fn count(&self) -> Result<u64> {
        let map: &Map = self.0.map("ARRIVALS").context("no ARRIVALS")?;
        let counts = PerCpuArray::<&MapData, u64>::try_from(map)?;
        Ok(counts.get(&(Arrival::Untranslated as u32), 0)?.iter().sum())
    }

    fn program(&mut self) -> Result<&mut SchedClassifier> {
        let program = self.0.program_mut("count_tc").context("no count_tc")?;
        Ok(program.try_into()?)
    }
}

/// Every pin's path, with its inode's number, which changes when it is pinned anew.
pub fn pinned_ids(node: &Machine) -> Result<BTreeMap<String, String>> {
    let listed = node.run(&format!("find {PINS} -type f -printf %p=%i\\n"))?;
    let pins = listed.lines().filter_map(|line| line.split_once('='));
    Ok(pins
        .map(|(path, inode)| (path.to_owned(), inode.to_owned()))
        .collect())
}

/// Waits for the program that is pinned last, after the first sync, and for the pins of pods that
/// have gone to follow them.
pub fn await_all_pinned(node: &Machine) -> Result<()> {
    node.unplug_dropped_pods();
    eventually("the pins are complete", || {
        node.run(&format!("ls {PINS}/programs/sluice_explain"))?;
        let devices = node.run("ls /sys/class/net")?;
        let known = entries::<u32, [u8; 48]>(node, "devices")?.len();
        ensure!(
            devices.lines().count() == known,
            "the agent knows {known} devices"
        );
        Ok(())
    })
}

pub fn any_is_owned(node: &Machine, matches: impl Fn(&Tuple, &Flow) -> bool) -> Result<bool> {
    Ok(records(node)?
        .iter()
        .any(|(key, flow)| flow.role == Role::OWNED && matches(key, flow)))
}

/// Of the flow that its backend sees coming from `source`.
pub fn is_owned(node: &Machine, protocol: Protocol, source: SocketAddr) -> Result<bool> {
    any_is_owned(node, |key, flow| {
        (key.protocol == net::Protocol::TCP) == (protocol == Protocol::Tcp)
            && SocketAddr::new(flow.source.ip(), flow.source_port) == source
    })
}

/// One of the kernel's SNMP counters.
pub fn statistic(machine: &Machine, name: &str) -> Result<u64> {
    let all: Value = serde_json::from_str(&machine.run(&format!("nstat -aszj {name}"))?)?;
    all["kernel"][name]
        .as_u64()
        .with_context(|| format!("no {name}"))
}
