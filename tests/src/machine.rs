//! A machine is a network namespace and a mount namespace, with a server that answers on it.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    panic,
    process::{self, Command},
    sync::Mutex,
    thread,
};

use anyhow::{Context, Result};
use nix::{
    ifaddrs::getifaddrs,
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::socket::bind,
};
use socket2::{Domain, Socket, Type};

use crate::{
    Family, TARGET_PORT, address::Addresses, confine::ensure_confined, daemon::output_of,
    traffic::server::Server,
};

const SYSCTLS: &[(&str, &str)] = &[
    // A new namespace inherits these from the real machine.
    ("net/ipv4/ip_forward", "0"),
    ("net/ipv4/conf/all/rp_filter", "0"),
    ("net/ipv4/conf/default/rp_filter", "0"),
    // Addresses are usable at once.
    ("net/ipv6/conf/all/accept_dad", "0"),
    ("net/ipv6/conf/default/accept_dad", "0"),
    // A rate limit would turn a refusal into a timeout.
    ("net/ipv4/icmp_ratemask", "0"),
    ("net/ipv6/icmp/ratemask", "\n"),
];

pub struct Machine {
    name: String,
    addresses: Addresses,
    net: File,
    mounts: File,
    server: Option<Server>,
    /// The source ports of its last UDP sockets.
    pub(crate) recent_ports: Mutex<VecDeque<u16>>,
    /// The links of its pods that have been dropped.
    pub(crate) abandoned_links: Mutex<BTreeSet<String>>,
}

impl Machine {
    /// A machine with no link yet. Whoever plugs it in assigns it `addresses`.
    pub fn new(name: &str, addresses: Addresses) -> Result<Self> {
        ensure_confined()?;
        let (net, mounts) = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
            mount_fresh("sysfs", "/sys")?;
            mount_fresh("bpf", "/sys/fs/bpf")?;
            let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
            Ok((open("net")?, open("mnt")?))
        })
        .with_context(|| format!("making the namespaces of {name}"))?;
        let mut machine = Self {
            name: name.to_owned(),
            addresses,
            net,
            mounts,
            server: None,
            recent_ports: Mutex::default(),
            abandoned_links: Mutex::default(),
        };
        machine.sysctl(SYSCTLS)?;
        machine.ip("link set lo up")?;
        machine.server = Some(machine.enter(|| Server::start(name, addresses))?);
        Ok(machine)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    pub fn address(&self, family: Family) -> IpAddr {
        self.addresses.get(family)
    }

    /// Where this machine's server listens, for TCP and UDP alike.
    pub fn endpoint(&self, family: Family) -> SocketAddr {
        SocketAddr::new(self.address(family), TARGET_PORT)
    }

    /// Starts one more server, which answers as `name` until it is dropped.
    pub fn serve(&self, name: &str, addresses: Addresses) -> Result<Server> {
        self.enter(|| Server::start(name, addresses))
    }

    /// Runs `work` on this machine. The sockets and processes that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            // A thread cannot change its mounts while it shares its root folder with others.
            unshare(CloneFlags::CLONE_FS)?;
            setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
            setns(&self.net, CloneFlags::CLONE_NEWNET)?;
            work()
        })
        .with_context(|| format!("on {self}"))
    }

    /// Runs a command line, split at whitespace, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let program = words.next().context("an empty command")?;
        self.output(Command::new(program).args(words), "")
    }

    /// Runs `command` on `input`, and returns what it printed.
    pub fn output(&self, command: &mut Command, input: &str) -> Result<String> {
        self.enter(|| output_of(command, input))
    }

    /// Runs each line as an `ip` command.
    pub fn ip(&self, lines: &str) -> Result<()> {
        self.output(Command::new("ip").args(["-batch", "-"]), lines)
            .map(drop)
    }

    /// Sets sysctls, named by their paths under `/proc/sys`.
    pub fn sysctl(&self, settings: &[(&str, &str)]) -> Result<()> {
        self.enter(|| {
            settings.iter().try_for_each(|(name, value)| {
                fs::write(format!("/proc/sys/{name}"), value)
                    .with_context(|| format!("setting {name}"))
            })
        })
    }

    /// Sends whole frames out of `device`. It receives nothing, and costs the receive path nothing.
    pub fn packet_socket(&self, device: &str) -> Result<Socket> {
        self.enter(|| {
            let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
            let link = getifaddrs()?
                .filter(|entry| entry.interface_name == device)
                .find_map(|entry| entry.address?.as_link_addr().copied())
                .with_context(|| format!("no device {device}"))?;
            bind(socket.as_raw_fd(), &link)?;
            Ok(socket)
        })
    }

    /// This machine, as `ip link ... netns` takes it.
    pub fn netns(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.net.as_raw_fd())
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

pub(crate) fn mount_fresh(kind: &str, at: &str) -> Result<()> {
    mount(Some(kind), at, Some(kind), MsFlags::empty(), None::<&str>)
        .with_context(|| format!("mounting a {kind} filesystem on {at}"))
}

/// Namespaces belong to threads, so a thread that ends is the way back out of one.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|e| panic::resume_unwind(e))
}
