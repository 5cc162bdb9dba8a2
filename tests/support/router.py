"""A home router's UPnP side. `python router.py IP` runs it for multicast, and prints its table as it changes."""

import asyncio
import contextlib
import re
import socket
import sys

from aiohttp import web

DEVICE = "urn:schemas-upnp-org:device:InternetGatewayDevice:1"
SERVICE = "urn:schemas-upnp-org:service:WANIPConnection:1"
OUTSIDE = "11.0.0.1"  # only ever reported, or used inside a network namespace
_KEY = {"RemoteHost": "string", "ExternalPort": "ui2", "Protocol": "string"}
_VALUE = {"InternalPort": "ui2", "InternalClient": "string", "Enabled": "boolean"}
_VALUE |= {"PortMappingDescription": "string", "LeaseDuration": "ui4"}
_RESULT = {"ExternalIPAddress": "string"}


def _action(name, arguments, direction):
    listed = "".join(
        f"<argument><name>New{each}</name><direction>{direction}</direction>"
        f"<relatedStateVariable>{each}</relatedStateVariable></argument>"
        for each in arguments
    )
    return f"<action><name>{name}</name><argumentList>{listed}</argumentList></action>"


def _envelope(body, status=200):
    text = f'<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/"><s:Body>{body}</s:Body></s:Envelope>'
    return web.Response(text=text, status=status, content_type="text/xml")


def _fault(code):
    error = f"<errorCode>{code}</errorCode><errorDescription>Error {code}</errorDescription>"
    detail = f'<detail><UPnPError xmlns="urn:schemas-upnp-org:control-1-0">{error}</UPnPError></detail>'
    return _envelope(f"<s:Fault><faultcode>s:Client</faultcode>{detail}</s:Fault>", 500)


class Router(asyncio.DatagramProtocol):
    def __init__(self, outside=OUTSIDE, only_permanent=False, refuses=False):
        self.table, self.on_change = {}, lambda: None
        self._outside, self._only_permanent, self._refuses = outside, only_permanent, refuses

    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, content, sender):
        if content.startswith(b"M-SEARCH") and DEVICE.encode() in content:
            lines = ["HTTP/1.1 200 OK", f"ST: {DEVICE}", f"USN: uuid:1::{DEVICE}", f"LOCATION: {self.location}", "", ""]
            self._transport.sendto("\r\n".join(lines).encode(), sender)

    async def _describe_device(self, _):
        service = (
            f"<service><serviceType>{SERVICE}</serviceType><serviceId>urn:upnp-org:serviceId:WANIPConn1</serviceId>"
            "<controlURL>/control</controlURL><eventSubURL>/events</eventSubURL><SCPDURL>/service</SCPDURL></service>"
        )
        device = f"<deviceType>{DEVICE}</deviceType><UDN>uuid:1</UDN><serviceList>{service}</serviceList>"
        return web.Response(text=f'<root xmlns="urn:schemas-upnp-org:device-1-0"><device>{device}</device></root>')

    async def _describe_service(self, _):
        actions = _action("AddPortMapping", _KEY | _VALUE, "in") + _action("DeletePortMapping", _KEY, "in")
        actions += _action("GetExternalIPAddress", _RESULT, "out")
        variables = "".join(
            f'<stateVariable sendEvents="no"><name>{name}</name><dataType>{kind}</dataType></stateVariable>'
            for name, kind in (_KEY | _VALUE | _RESULT).items()
        )
        body = f"<actionList>{actions}</actionList><serviceStateTable>{variables}</serviceStateTable>"
        return web.Response(text=f'<scpd xmlns="urn:schemas-upnp-org:service-1-0">{body}</scpd>')

    async def _control(self, request):
        action = request.headers["SOAPAction"].strip('"').partition("#")[2]
        given, result = dict(re.findall(r"<New(\w+)>([^<]*)<", await request.text())), ""
        if action == "GetExternalIPAddress":
            result = f"<NewExternalIPAddress>{self._outside}</NewExternalIPAddress>"
        elif self._refuses or given["RemoteHost"]:
            return _fault(606)
        elif action == "DeletePortMapping":
            del self.table[int(given["ExternalPort"])]
        elif self._only_permanent and given["LeaseDuration"] != "0":
            return _fault(725)
        else:
            target = f"{given['InternalClient']}:{given['InternalPort']}"
            if self.table.setdefault(int(given["ExternalPort"]), target) != target:
                return _fault(718)
        self.on_change()
        return _envelope(f'<u:{action}Response xmlns:u="{SERVICE}">{result}</u:{action}Response>')

    @contextlib.asynccontextmanager
    async def running(self, ip, search_socket):
        application = web.Application()
        application.router.add_get("/device", self._describe_device)
        application.router.add_get("/service", self._describe_service)
        application.router.add_post("/control", self._control)
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, ip, 0).start()
        self.location = f"http://{ip}:{runner.addresses[0][1]}/device"
        await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, sock=search_socket)
        try:
            yield self
        finally:
            self._transport.close()
            await runner.cleanup()


async def main(ip):
    search = socket.socket(type=socket.SOCK_DGRAM)
    search.bind(("", 1900))
    search.setsockopt(
        socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, b"".join(map(socket.inet_aton, ("239.255.255.250", ip)))
    )
    async with Router().running(ip, search) as router:
        router.on_change = lambda: print(router.table, flush=True)
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
