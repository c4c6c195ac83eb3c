# Position-independent copies of protobuf, Abseil and re2, from the distribution's sources.
# liboffload links them statically and hides them, so that it can share a process with any other
# gRPC or protobuf. The distribution's own archives cannot go into a shared library.
P := $(wildcard protobuf-*/)
A := $(wildcard abseil-*/)
R := $(wildcard re2-*/)
NOT := grep -vE 'test|benchmark|mock|fuzz|/compiler/|protobuf/util/|/log/|gentables|print_hash_of|_win|matchers'
SRCS := $(shell find $(P)src/google/protobuf $(A)absl $(R)re2 $(R)util/rune.cc $(R)util/strutil.cc -name '*.cc' | sort -r | $(NOT))
SRCS += $(P)src/google/protobuf/stubs/bytestream.cc
TABLES := perl_groups.o unicode_groups.o unicode_casefold.o
CXX := /usr/bin/g++
CXXFLAGS := -std=c++17 -O2 -DNDEBUG -fPIC -DHAVE_ZLIB=1 -ffunction-sections -fdata-sections -w -I$(P)src -I$(A) -I$(R)

libpicdeps.a: $(sort $(SRCS:.cc=.o))
	ar x /usr/lib/$$($(CXX) -dumpmachine)/libre2.a $(TABLES)
	rm -f $@
	ar qcs $@ $^ $(TABLES)
