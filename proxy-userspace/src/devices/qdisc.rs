//! Asks which qdisc holds a device's ingress hook. aya cannot tell, and attaching does not await.

use anyhow::Result;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_ECHO, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{TcAttribute, TcHandle, TcMessage},
    },
};

/// The qdisc's kind, if the device has one there.
pub fn ingress_qdisc(device: u32) -> Result<Option<String>> {
    let mut qdisc = TcMessage::with_index(device.try_into()?);
    qdisc.header.parent = TcHandle::INGRESS;
    let mut request = NetlinkMessage::from(Message::GetQueueDiscipline(qdisc));
    // The acknowledgment is the only answer when there is nothing to tell.
    request.header.flags = NLM_F_REQUEST | NLM_F_ECHO | NLM_F_ACK;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);

    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind_auto()?;
    socket.send(&bytes, 0)?;
    let answer = NetlinkMessage::deserialize(&socket.recv_from_full()?.0)?;
    let NetlinkPayload::InnerMessage(Message::NewQueueDiscipline(qdisc)) = answer.payload else {
        return Ok(None);
    };
    Ok(qdisc
        .attributes
        .into_iter()
        .find_map(|attribute| match attribute {
            TcAttribute::Kind(kind) => Some(kind),
            _ => None,
        }))
}
