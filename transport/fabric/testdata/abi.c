/* Compiles only if abi.h agrees with libfabric's own headers. */
#include "../abi.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>

#define VALUE(name) _Static_assert((long long)OFI_##name == (long long)FI_##name, #name)
#define FIELD(Ours, ours, Theirs, theirs)                                         \
  _Static_assert(offsetof(Ours, ours) == offsetof(struct Theirs, theirs) &&       \
                     sizeof((Ours*)0)->ours == sizeof((struct Theirs*)0)->theirs, \
                 #ours)
#define WHOLE(Ours, Theirs) _Static_assert(sizeof(Ours) == sizeof(struct Theirs), #Ours)

VALUE(MSG);
VALUE(RECV);
VALUE(SEND);
VALUE(TRANSMIT_COMPLETE);
VALUE(LOCAL_COMM);
VALUE(REMOTE_COMM);
VALUE(CONTEXT);
VALUE(CONTEXT2);
VALUE(MR_LOCAL);
VALUE(MR_VIRT_ADDR);
VALUE(MR_ALLOCATED);
VALUE(MR_PROV_KEY);
VALUE(MR_ENDPOINT);
VALUE(EP_RDM);
VALUE(THREAD_DOMAIN);
VALUE(RM_ENABLED);
VALUE(CQ_FORMAT_MSG);
VALUE(WAIT_FD);
VALUE(GETWAIT);
VALUE(ENABLE);
VALUE(EAVAIL);
_Static_assert(OFI_ANY_ADDRESS == FI_ADDR_UNSPEC && OFI_VERSION == FI_VERSION(1, 9), "constants");
_Static_assert(sizeof(struct fi_context2) == 64 && sizeof(Failure) >= sizeof(struct fi_cq_err_entry), "room");

WHOLE(VectorAttributes, fi_av_attr);
WHOLE(QueueAttributes, fi_cq_attr);
WHOLE(Completion, fi_cq_msg_entry);
FIELD(VectorAttributes, count, fi_av_attr, count);
FIELD(QueueAttributes, format, fi_cq_attr, format);
FIELD(QueueAttributes, wait, fi_cq_attr, wait_obj);
FIELD(Completion, length, fi_cq_msg_entry, len);
FIELD(Failure, error, fi_cq_err_entry, err);
FIELD(SendAttributes, opFlags, fi_tx_attr, op_flags);
FIELD(EndpointAttributes, largestMessage, fi_ep_attr, max_msg_size);
FIELD(DomainAttributes, name, fi_domain_attr, name);
FIELD(DomainAttributes, threading, fi_domain_attr, threading);
FIELD(DomainAttributes, resourceManagement, fi_domain_attr, resource_mgmt);
FIELD(DomainAttributes, addressVector, fi_domain_attr, av_type);
FIELD(DomainAttributes, registration, fi_domain_attr, mr_mode);
FIELD(FabricAttributes, provider, fi_fabric_attr, prov_name);
FIELD(LinkAttributes, bitsPerSecond, fi_link_attr, speed);
FIELD(Adapter, link, fid_nic, link_attr);
FIELD(Info, caps, fi_info, caps);
FIELD(Info, mode, fi_info, mode);
FIELD(Info, addressFormat, fi_info, addr_format);
FIELD(Info, send, fi_info, tx_attr);
FIELD(Info, endpoint, fi_info, ep_attr);
FIELD(Info, domain, fi_info, domain_attr);
FIELD(Info, fabric, fi_info, fabric_attr);
FIELD(Info, adapter, fi_info, nic);
FIELD(CommonCalls, close, fi_ops, close);
FIELD(CommonCalls, bind, fi_ops, bind);
FIELD(CommonCalls, control, fi_ops, control);
FIELD(FabricCalls, openDomain, fi_ops_fabric, domain);
FIELD(FabricCalls, tryWait, fi_ops_fabric, trywait);
FIELD(DomainCalls, openVector, fi_ops_domain, av_open);
FIELD(DomainCalls, openQueue, fi_ops_domain, cq_open);
FIELD(DomainCalls, openEndpoint, fi_ops_domain, endpoint);
FIELD(RegistrationCalls, add, fi_ops_mr, reg);
FIELD(VectorCalls, insert, fi_ops_av, insert);
FIELD(QueueCalls, read, fi_ops_cq, read);
FIELD(QueueCalls, readFailure, fi_ops_cq, readerr);
FIELD(NameCalls, getName, fi_ops_cm, getname);
FIELD(MessageCalls, receive, fi_ops_msg, recv);
FIELD(MessageCalls, send, fi_ops_msg, send);
FIELD(Object, common, fid, ops);
FIELD(Object, fabric, fid_fabric, ops);
FIELD(Object, domain, fid_domain, ops);
FIELD(Object, vector, fid_av, ops);
FIELD(Object, queue, fid_cq, ops);
FIELD(Object, descriptor, fid_mr, mem_desc);
FIELD(Object, registration, fid_domain, mr);
FIELD(Object, names, fid_ep, cm);
FIELD(Object, messages, fid_ep, msg);
