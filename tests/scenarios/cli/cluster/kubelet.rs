//! Stands in for a kubelet behind the real API server. It runs each `exec` on a node of the lab.
//!
//! The API server speaks SPDY/3.1 to a kubelet. It opens the streams for the exit status, the
//! output and the errors in that order, so none of its compressed headers has to be read.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::PathBuf,
    process::{Command, Output},
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use anyhow::{Context, Result};
use lab::{Family, Node, sluice_binary};
use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};
use serde_json::json;
use socket2::SockRef;

/// A pod whose name has this is never answered for.
pub const SILENT: &str = "silent";
/// A pod whose name has this gets the answer that the first such pod got. Real nodes work side by
/// side, each on its own CPUs, which hundreds of processes on one machine would not show.
pub const ECHO: &str = "echo";
/// The last line of every log.
pub const CARELESS_LINE: &str = "sent Bearer hunter2 through http://me:hunter2@proxy:3128";

pub struct Kubelet {
    listener: TcpListener,
    pub port: u16,
}

impl Kubelet {
    pub fn start(node: &Node) -> Result<Self> {
        let identity = rcgen::generate_simple_self_signed([node.name().to_owned()])?;
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        #[expect(
            deprecated,
            reason = "ring builds quickly, and this link guards no secret"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)?;
        let runner = Arc::new(Runner {
            tls: Arc::new(tls),
            binary: sluice_binary()?,
            log: node.agent.config_file().with_file_name("agent.log"),
            answers: Mutex::default(),
        });
        node.enter(|| {
            let listener = TcpListener::bind((node.address(Family::V4), 0))?;
            let (port, accepting) = (listener.local_addr()?.port(), listener.try_clone()?);
            // A thread begins in the namespaces of the one that starts it.
            thread::spawn(move || {
                for socket in accepting.incoming().map_while(Result::ok) {
                    let runner = runner.clone();
                    thread::spawn(move || serve(socket, &runner));
                }
            });
            Ok(Self { listener, port })
        })
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

struct Runner {
    tls: Arc<ServerConfig>,
    binary: PathBuf,
    log: PathBuf,
    /// By query, for [`ECHO`].
    answers: Mutex<HashMap<String, Output>>,
}

impl Runner {
    fn run(&self, query: &str) -> Result<Output> {
        let words = query
            .split('&')
            .filter_map(|pair| pair.strip_prefix("command="));
        let words = words
            .skip(1)
            .map(|word| word.replace("%3D", "=").replace("%2F", "/"));
        Ok(Command::new(&self.binary).args(words).output()?)
    }

    fn echo(&self, query: &str) -> Result<Output> {
        let mut answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        if !answers.contains_key(query) {
            answers.insert(query.to_owned(), self.run(query)?);
        }
        Ok(answers[query].clone())
    }
}

fn serve(socket: TcpStream, runner: &Runner) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut stream = BufReader::new(StreamOwned::new(
        ServerConnection::new(runner.tls.clone())?,
        socket,
    ));
    let lines = stream.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let target = head
        .first()
        .and_then(|line| line.split(' ').nth(1))
        .context("no request")?;
    if target.starts_with("/containerLogs/") {
        let log = fs::read_to_string(&runner.log)? + CARELESS_LINE;
        let length = log.len();
        write!(
            stream.get_mut(),
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{log}"
        )?;
    } else if !target.contains(SILENT) {
        let streams = accept_streams(&mut stream)?;
        let (_, query) = target.split_once('?').context("no command")?;
        let run = if target.contains(ECHO) {
            Runner::echo
        } else {
            Runner::run
        };
        answer(stream.get_mut(), streams, &run(runner, query)?)?;
    }
    stream.get_mut().flush()?;
    // Closing first could reset the connection, with the answer unread.
    Ok(stream.read_to_end(&mut Vec::new()).map(drop)?)
}

fn frame(start: [u8; 4], flags: u8, payload: &[u8]) -> Result<Vec<u8>> {
    let length = u32::try_from(payload.len())?.to_be_bytes();
    Ok([&start, &[flags][..], &length[1..], payload].concat())
}

/// Returns the streams' IDs.
fn accept_streams(stream: &mut BufReader<impl Read + Write>) -> Result<Vec<[u8; 4]>> {
    const SYN_STREAM: [u8; 4] = [0x80, 3, 0, 1];
    const SYN_REPLY: [u8; 4] = [0x80, 3, 0, 2];
    const ZLIB_START: &[u8] = &[0x78, 1];
    /// A stored block with a count of no headers, and a flush.
    const NO_HEADERS: &[u8] = b"\0\x04\0\xfb\xff\0\0\0\0\0\0\0\xff\xff";

    stream.get_mut().write_all(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\
          X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n",
    )?;
    let mut ids = Vec::new();
    while ids.len() < 3 {
        let mut head = [0; 8];
        stream.read_exact(&mut head)?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[5], head[6], head[7]]).try_into()?];
        stream.read_exact(&mut payload)?;
        if head.starts_with(&SYN_STREAM) {
            let id = *payload.first_chunk().context("no stream ID")?;
            let start = if ids.is_empty() { ZLIB_START } else { &[] };
            stream.get_mut().write_all(&frame(
                SYN_REPLY,
                0,
                &[&id, start, NO_HEADERS].concat(),
            )?)?;
            ids.push(id);
        }
    }
    Ok(ids)
}

fn answer(stream: &mut impl Write, ids: Vec<[u8; 4]>, output: &Output) -> Result<()> {
    const FIN: u8 = 1;
    let status = match output.status.code().context("killed")? {
        0 => json!({ "status": "Success" }),
        code => json!({
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "details": { "causes": [{ "reason": "ExitCode", "message": code.to_string() }] },
        }),
    };
    let contents = [
        &status.to_string().into_bytes(),
        &output.stdout,
        &output.stderr,
    ];
    for (id, content) in ids.into_iter().zip(contents).rev() {
        if !content.is_empty() {
            stream.write_all(&frame(id, 0, content)?)?;
        }
        stream.write_all(&frame(id, FIN, &[])?)?;
    }
    Ok(())
}
