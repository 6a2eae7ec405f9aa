//! The kernel's NFS client, whose sockets belong to no process.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc::{self, Receiver},
    thread,
};

use anyhow::{Result, ensure};
use lab::{Lab, Machine, SERVICE_PORT};

const PORT: u16 = 2049;

pub fn kernel_client_follows_the_service(lab: &Lab) -> Result<()> {
    let (old, new) = (lab.add_pod("old", 0)?, lab.add_pod("new", 1)?);
    let (connections, _others) = (serve(lab, &old, 111)?, serve(lab, &new, 222)?);
    let service = lab.service("nfs").backends(&[&old]);
    super::publish_as(lab, &service, "TCP", PORT)?;

    // The kubelet mounts volumes from the node itself.
    let (node, ip) = (lab.node(0), service.cluster_ip().ip());
    let folder = lab::scratch("nfs")?.display().to_string();
    let ports = format!("port={SERVICE_PORT},mountport={SERVICE_PORT},proto=tcp,mountproto=tcp");
    let options = format!("vers=3,nolock,noacl,soft,timeo=100,addr={ip},{ports}");
    node.run(&format!(
        "mount --internal-only -t nfs -o {options} {ip}:/ {folder}"
    ))?;
    let is_served_by = |server: &str| {
        let files = node.run(&format!("stat --file-system --format=%c {folder}"))?;
        ensure!(files.trim() == server, "{files} answers, not {server}");
        Ok(())
    };
    is_served_by("111")?;

    super::publish_as(lab, &service.backends(&[&new]), "TCP", PORT)?;
    for connection in connections.try_iter() {
        // Those of the mount itself have ended already.
        let _ = connection.shutdown(Shutdown::Both);
    }
    is_served_by("222")?;
    node.run(&format!("umount --internal-only {folder}"))
        .map(drop)
}

/// Serves an empty folder that has room for `files` files, and hands out its connections.
fn serve(lab: &Lab, pod: &Machine, files: u32) -> Result<Receiver<TcpStream>> {
    let listener = pod.enter(|| Ok(TcpListener::bind((pod.address(lab.family), PORT))?))?;
    let (accepted, connections) = mpsc::channel();
    thread::spawn(move || -> Result<()> {
        loop {
            let (stream, _) = listener.accept()?;
            accepted.send(stream.try_clone()?)?;
            thread::spawn(move || answer_calls(stream, files));
        }
    });
    Ok(connections)
}

/// ONC RPC over TCP (RFC 5531), in which everything is a 32-bit word.
fn answer_calls(mut stream: TcpStream, files: u32) -> Result<()> {
    const LAST_FRAGMENT: u32 = 1 << 31;
    loop {
        let mut mark = [0; 4];
        stream.read_exact(&mut mark)?;
        let mut call = vec![0; (u32::from_be_bytes(mark) & !LAST_FRAGMENT).try_into()?];
        stream.read_exact(&mut call)?;
        let word = |index: usize| u32::from_be_bytes(call.as_chunks().0[index]);
        let (status, results) = results(word(3), word(5), files).map_or((1, vec![]), |r| (0, r));
        let reply = [&[word(0), 1, 0, 0, 0, status], &results[..]].concat();
        let mark = LAST_FRAGMENT | u32::try_from(reply.len() * 4)?;
        let words = [mark].into_iter().chain(reply);
        stream.write_all(&words.flat_map(u32::to_be_bytes).collect::<Vec<_>>())?;
    }
}

/// As much of NFS version 3 (RFC 1813) as a mount and `statfs` call.
fn results(program: u32, procedure: u32, files: u32) -> Option<Vec<u32>> {
    const NFS: u32 = 100_003;
    const MOUNT: u32 = 100_005;
    Some(match (program, procedure) {
        // NULL and UMNT.
        (NFS | MOUNT, 0) | (MOUNT, 3) => vec![],
        // MNT: a file handle, and AUTH_UNIX.
        (MOUNT, 1) => vec![0, 4, 1, 1, 1],
        // GETATTR: a folder.
        (NFS, 1) => [&[0, 2, 0o755, 2], &[0; 11][..], &[1], &[0; 6]].concat(),
        // ACCESS.
        (NFS, 4) => vec![0, 0, 0x3f],
        // FSSTAT.
        (NFS, 18) => [&[0; 9][..], &[files], &[0; 5]].concat(),
        // FSINFO.
        (NFS, 19) => [&[0, 0], &[4096; 7][..], &[1, 0, 1, 0, 0]].concat(),
        // PATHCONF.
        (NFS, 20) => vec![0, 0, 1, 255, 1, 1, 0, 1],
        _ => return None,
    })
}
