/* Lets Python bindings that were built for ROCm 10 drive the compiler of ROCm 6.3. */
#include <dlfcn.h>
#include <stdint.h>

#ifdef BRIDGE_LLVM
/* The bindings bundle an LLVM whose bitcode is too new for that compiler. This library takes its
   place, links to LLVM 19, and adds the three functions that LLVM only defines in a header. */
#define FORWARD(all, one) \
  void LLVMInitializeAMDGPU##one(void); \
  void LLVMInitializeAll##all(void) { LLVMInitializeAMDGPU##one(); }
FORWARD(TargetInfos, TargetInfo)
FORWARD(Targets, Target)
FORWARD(TargetMCs, TargetMC)
#endif

#ifdef BRIDGE_COMGR
/* comgr 3 dropped actions 3, 5 and 14 and language 3 of comgr 2, and closed the gaps. */
static void *older(const char *name) { return dlsym(dlopen("libamd_comgr.so.2", RTLD_NOW), name); }

int amd_comgr_do_action(int action, uint64_t info, uint64_t input, uint64_t output) {
  int (*function)(int, uint64_t, uint64_t, uint64_t) = older(__func__);
  action += action >= 3;
  action += action >= 5;
  action += action >= 14;
  return function(action, info, input, output);
}

int amd_comgr_action_info_set_language(uint64_t info, int language) {
  int (*function)(uint64_t, int) = older(__func__);
  return function(info, language < 3 ? language : language + 1);
}
#endif
