// libibverbs, loaded on first use. Posting and polling are inline in its header and need no symbol.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>

#include "base/failure.h"
#include "base/fd.h"

// The header makes macros of these, which would link to the library.
#undef ibv_get_device_list
#undef ibv_query_port

namespace ranklink {

class Library {
  Library();
  void* find(const char* name) const;
  void* const handle_;

 public:
  static const Library& get();

#define RANKLINK_VERB(name) \
  decltype(&::name) const name = reinterpret_cast<decltype(&::name)>(find(#name))
  RANKLINK_VERB(ibv_get_device_list);
  RANKLINK_VERB(ibv_free_device_list);
  RANKLINK_VERB(ibv_open_device);
  RANKLINK_VERB(ibv_close_device);
  RANKLINK_VERB(ibv_query_device);
  RANKLINK_VERB(ibv_query_port);
  RANKLINK_VERB(ibv_query_gid);
  RANKLINK_VERB(ibv_query_pkey);
  RANKLINK_VERB(_ibv_query_gid_table);
  RANKLINK_VERB(ibv_get_async_event);
  RANKLINK_VERB(ibv_ack_async_event);
  RANKLINK_VERB(ibv_alloc_pd);
  RANKLINK_VERB(ibv_dealloc_pd);
  RANKLINK_VERB(ibv_reg_mr_iova2);
  RANKLINK_VERB(ibv_dereg_mr);
  RANKLINK_VERB(ibv_create_comp_channel);
  RANKLINK_VERB(ibv_destroy_comp_channel);
  RANKLINK_VERB(ibv_create_cq);
  RANKLINK_VERB(ibv_destroy_cq);
  RANKLINK_VERB(ibv_get_cq_event);
  RANKLINK_VERB(ibv_ack_cq_events);
  RANKLINK_VERB(ibv_create_srq);
  RANKLINK_VERB(ibv_destroy_srq);
  RANKLINK_VERB(ibv_create_qp);
  RANKLINK_VERB(ibv_modify_qp);
  RANKLINK_VERB(ibv_destroy_qp);
  RANKLINK_VERB(ibv_wc_status_str);
  RANKLINK_VERB(ibv_event_type_str);
#undef RANKLINK_VERB
};

inline const Library& verbs() { return Library::get(); }

// A forked child shares its parent's verbs objects, so it must not free them.
template <class T>
struct Deleter {
  int (*close)(T*) = nullptr;
  unsigned depth = fork_depth();
  void operator()(T* object) const {
    if (depth == fork_depth()) close(object);
  }
};
template <class T>
using Owned = std::unique_ptr<T, Deleter<T>>;

// Explains errno after a verb has failed.
Failure verbs_failure(const std::string& what);

template <class T>
Owned<T> own(T* object, int (*close)(T*), const std::string& what) {
  if (!object) throw verbs_failure(what);
  return Owned<T>(object, {close});
}

void make_nonblocking(int fd);

}  // namespace ranklink
