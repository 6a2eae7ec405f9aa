//! Fragments and source ports fare as they do in the kernel's own NAT.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header, UdpHeader};
use lab::{Family, Lab, Machine, Scenario};
use nix::{errno::Errno, libc};
use socket2::{Domain, Socket, Type};

use super::{
    case,
    flows::{Cast, EXCHANGES, PACE, ways},
    on_every_path, on_the_overlay,
};
use crate::support::echo::{self, Echo};

const PATIENCE: Duration = Duration::from_secs(3);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        case(datagram_whose_first_fragment_comes_last_is_answered).only(on_every_path),
        case(large_datagrams_of_the_host_are_all_answered).only(on_the_overlay),
        case(privileged_source_port_stays_privileged).only(on_the_overlay),
    ]
}

fn datagram_whose_first_fragment_comes_last_is_answered(lab: &Lab) -> Result<()> {
    let Cast { pod, web, .. } = &Cast::with_backend_on(lab, 1)?;
    for (client, to) in ways(lab, &[pod, &lab.outside_client], web) {
        let socket = patient_client(lab, client)?;
        let from = SocketAddr::new(client.address(lab.family), socket.local_addr()?.port());
        let raw = client.enter(|| {
            let protocol = Some(libc::IPPROTO_RAW.into());
            Ok(Socket::new(Domain::for_address(to), Type::RAW, protocol)?)
        })?;
        let answer = || {
            let (_, sender) = socket.recv_from(&mut [0])?;
            ensure!(sender == to, "the answer came from {sender}");
            Ok(())
        };
        // The first opens the flow, and the second joins it when it is long.
        for (id, earlier) in [(from.port(), 0), (!from.port(), EXCHANGES)] {
            for _ in 0..earlier {
                socket.send_to(b"who", to)?;
                answer()?;
                thread::sleep(PACE);
            }
            for fragment in fragments(from, to, id)?.iter().rev() {
                raw.send_to(fragment, &SocketAddr::new(to.ip(), 0).into())?;
            }
            answer().with_context(|| format!("{client} → {to}, after {earlier} exchanges"))?;
        }
    }
    // These programs would reuse no verdict for the next scenario's UDP.
    if lab.shape.is_sluice() {
        lab.nodes
            .iter()
            .try_for_each(|node| node.agent.stop().map(drop))?;
    }
    Ok(())
}

/// One datagram in three IP packets.
fn fragments(from: SocketAddr, to: SocketAddr, id: u16) -> Result<Vec<Vec<u8>>> {
    const SIZE: u16 = 1000;

    let payload = [7; 2500];
    let mut udp = UdpHeader::without_ipv4_checksum(from.port(), to.port(), payload.len())?;
    let v6 = |address| match address {
        IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    // Leading zeros add nothing to a checksum, so this is right for IPv4 too.
    udp.checksum = udp.calc_checksum_ipv6_raw(v6(from.ip()), v6(to.ip()), &payload)?;
    let datagram = [&udp.to_bytes()[..], &payload].concat();
    let packet = |(index, part): (u16, &[u8])| {
        let length = u16::try_from(part.len())?;
        let (offset, has_more) = (IpFragOffset::try_new(index * SIZE / 8)?, length == SIZE);
        let headers = if let (IpAddr::V4(from), IpAddr::V4(to)) = (from.ip(), to.ip()) {
            let mut ip = Ipv4Header::new(length, 64, IpNumber::UDP, from.octets(), to.octets())?;
            (ip.identification, ip.fragment_offset) = (id, offset);
            (ip.dont_fragment, ip.more_fragments) = (false, has_more);
            ip.to_bytes().to_vec()
        } else {
            let ip = Ipv6Header {
                payload_length: length + 8,
                next_header: IpNumber::IPV6_FRAGMENTATION_HEADER,
                hop_limit: 64,
                source: v6(from.ip()),
                destination: v6(to.ip()),
                ..Ipv6Header::default()
            };
            let fragment = Ipv6FragmentHeader::new(IpNumber::UDP, offset, has_more, id.into());
            [&ip.to_bytes()[..], &fragment.to_bytes()].concat()
        };
        Ok([&headers, part].concat())
    };
    (0..)
        .zip(datagram.chunks(SIZE.into()))
        .map(packet)
        .collect()
}

/// The way to the backend is narrower than the route to the ClusterIP.
fn large_datagrams_of_the_host_are_all_answered(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 1)?;
    for ignores_path_mtu in [false, true] {
        let service = lab.service(&format!("echo-{ignores_path_mtu}"));
        let service = service.backends(&[&backend]);
        let echo = Echo::behind(lab, &service, &backend)?;
        echo.0.set_read_timeout(Some(PATIENCE))?;
        let socket = patient_client(lab, lab.node(0))?;
        if ignores_path_mtu {
            ignore_path_mtu(&socket, lab.family)?;
        }
        for datagram in 1..=3 {
            echo.trip(&socket, service.cluster_ip(), 3000)
                .with_context(|| format!("datagram {datagram} to {}", service.name()))?;
        }
    }
    Ok(())
}

/// As DNS servers do.
fn ignore_path_mtu(socket: &UdpSocket, family: Family) -> Result<()> {
    let (level, name, value) = family.pick(
        (
            libc::IPPROTO_IP,
            libc::IP_MTU_DISCOVER,
            libc::IP_PMTUDISC_OMIT,
        ),
        (
            libc::IPPROTO_IPV6,
            libc::IPV6_MTU_DISCOVER,
            libc::IPV6_PMTUDISC_OMIT,
        ),
    );
    let (pointer, size) = ((&raw const value).cast(), size_of_val(&value).try_into()?);
    // SAFETY: the option is an `int`, and `pointer` and `size` describe one that outlives the call.
    Errno::result(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, size) })?;
    Ok(())
}

fn patient_client(lab: &Lab, machine: &Machine) -> Result<UdpSocket> {
    let socket = echo::client(lab, machine)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

/// An NFS server demands that of its clients.
fn privileged_source_port_stays_privileged(lab: &Lab) -> Result<()> {
    const PORT: u16 = 700;

    let Cast { backend, web, .. } = &Cast::with_backend_on(lab, 1)?;
    for (client, to) in ways(lab, &[lab.node(0), &lab.outside_client], web) {
        let outcomes = [
            client.connect_from(PORT, to)?.ask()?,
            client.udp_from(lab.family, PORT)?.ask(to)?,
        ];
        for outcome in outcomes {
            let source = outcome.answered_by(backend)?.peer;
            ensure!(source.port() < 1024, "{client} → {to} became {source}");
        }
    }
    Ok(())
}
